"""Run the documented server commands through vLLM's argument parser and attention selector."""

import itertools
import json
import re
import shlex
from pathlib import Path

from kpatch.testing import fetch_release, plan
from tests.deploy.helpers import get_code_block, get_default_release, get_dockerfile_default
from tests.deploy.test_kubernetes import get_server_container
from tests.support import RELEASES, REPOSITORY, run_in_vllm

DEPLOYMENT_PAGE = (REPOSITORY / "docs/deployment.md").read_text()
RELEASE = get_default_release()


def test_default_release_supports_dflash():
    assert RELEASE in RELEASES
    assert plan("dflash-draft-backend", RELEASE).status != "inapplicable"
    assert f"`{get_dockerfile_default('BASE_IMAGE')}`" in DEPLOYMENT_PAGE


def test_vllm_accepts_documented_commands(monkeypatch):
    arguments = shlex.split(get_code_block("Run the server", "sh").replace("\\\n", ""))
    image_index = arguments.index("kimi-mi300x")
    variables = dict(
        value.split("=")
        for option, value in itertools.pairwise(arguments[:image_index])
        if option == "-e"
    )
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    multi_node_arguments = [
        shlex.split(row) for row in re.findall(r"^\| [\w ]+ \| `(--.*)` \|$", DEPLOYMENT_PAGE, re.M)
    ]
    commands = [
        arguments[image_index + 1 :] + extra_arguments
        for extra_arguments in ([], *multi_node_arguments)
    ]
    commands.append(get_server_container()["args"])
    k3_page = (REPOSITORY / "docs/k3.md").read_text().replace("\\\n", "")
    (k3_arguments,) = map(shlex.split, re.findall(r"^docker run .*", k3_page, re.M))
    commands.append(k3_arguments[k3_arguments.index("kimi-k3") + 1 :])
    # vLLM rejects an unknown name or an invalid value when the driver reads the variable.
    k3_variables = dict(re.findall(r"-e (VLLM_\w+)=(\S+)", k3_page))
    assert "VLLM_USE_RUST_FRONTEND" not in k3_variables
    for name, value in k3_variables.items():
        monkeypatch.setenv(name, value)
    pod_variables = {
        entry["name"]: entry["value"] for entry in get_server_container()["env"] if "value" in entry
    }
    assert pod_variables == variables

    driver = Path(__file__).with_name("serve_arguments.py")
    names = variables | k3_variables
    process = run_in_vllm(
        RELEASE, fetch_release(RELEASE), driver, json.dumps(commands), *names, warm=True
    )
    result = json.loads(process.stdout.splitlines()[-1])

    single_node, head, worker, ray, pod, k3 = result["commands"]
    assert pod == single_node
    assert (k3["tool_call_parser"], k3["speculative_config"]["method"]) == ("kimi_k3", "dspark")
    k3_draft = re.search(r"DRAFT_MODEL=\S+/(\S+)", k3_page)[1]
    assert k3["speculative_config"]["model"] == f"/opt/draft-models/{k3_draft}"
    assert (single_node["model_tag"], single_node["tensor_parallel_size"]) == (
        "moonshotai/Kimi-K2.6",
        8,
    )
    draft = get_dockerfile_default("DRAFT_MODEL").partition("/")[2]
    assert single_node["speculative_config"]["model"] == f"/opt/draft-models/{draft}"
    assert (head["tensor_parallel_size"], head["nnodes"], head["headless"]) == (16, 2, False)
    assert (worker["node_rank"], worker["headless"]) == (1, True)
    assert ray["distributed_executor_backend"] == "ray"
    assert result["backends"] == {
        "target": "AiterMLABackend",
        "draft": "AiterFlashAttentionBackend",
        "draft by default": "RocmAttentionBackend",
    }
    assert result["triton_mla"] == {"3": False, "4": True, "7": True}
    assert {name: result["variables"][name] for name in variables} == {
        "VLLM_ROCM_USE_AITER": True,
        "VLLM_ROCM_QUICK_REDUCE_QUANTIZATION": "INT4",
    }
