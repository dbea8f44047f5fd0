"""The parts of `scripts/test-gpu` that run on a CPU: its checkpoint, its client, and its errors."""

import contextlib
import os
import subprocess

import pytest

from tests.harness.real_engine import RealEngine
from tests.support import ENVIRONMENTS, REPOSITORY, copy_release, get_vllm_python

from .client import CONSTRAINTS, ChatClient, classify_response
from .installs import Install
from .script import SCRIPT_TOKENS

RELEASE = ENVIRONMENTS[-1]
VALID_ARGUMENTS = '{"size": "S", "count": 1, "note": ""}'


@pytest.mark.parametrize(
    ("finish_reason", "calls", "expected"),
    [
        ("tool_calls", [("order", VALID_ARGUMENTS)], "valid"),
        ("tool_calls", [("order", VALID_ARGUMENTS), ("order", "{}")], "invalid"),
        ("tool_calls", [("order", VALID_ARGUMENTS[:-1])], "invalid"),
        ("tool_calls", [("get_weather", VALID_ARGUMENTS)], "invalid"),
        ("stop", [], "no call"),
        ("length", [("order", "{")], "truncated"),
    ],
)
def test_classifies_response(finish_reason, calls, expected):
    tool_calls = [{"name": name, "arguments": arguments} for name, arguments in calls]
    assert classify_response({"finish_reason": finish_reason, "tool_calls": tool_calls}) == expected


def test_script_reports_missing_gpu(tmp_path):
    """The script runs as a copy whose device paths do not exist, so this passes with a GPU too."""
    script = (REPOSITORY / "scripts/test-gpu").read_text()
    for device in ("/dev/nvidiactl", "/dev/kfd"):
        script = script.replace(device, f"{tmp_path}/{os.path.basename(device)}")
    result = subprocess.run(["bash", "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 2
    assert result.stderr.startswith("error: no GPU found")


@pytest.mark.long
def test_checkpoint_generates_script(tmp_path):
    install = Install(get_vllm_python(RELEASE), tmp_path)
    output = install.run_module("generation", "tests.gpu.greedy_generation", tmp_path / "model")
    assert "".join(SCRIPT_TOKENS[1:]) in output.splitlines()


@pytest.mark.long
def test_client_with_scripted_engine(tmp_path):
    install = Install(get_vllm_python(RELEASE), copy_release(RELEASE, tmp_path))
    install.run_kpatch("apply", "--skip", "cache-kernels")
    with RealEngine(RELEASE, tmp_path, drafts=4, slow=True) as engine:
        prompt = engine.store_script("".join(SCRIPT_TOKENS[1:-1]), draft_error_rate=0.3)
        with contextlib.closing(ChatClient(engine.url, prompt)) as client:
            assert client.is_healthy()
            expected = ("tool_calls", [("get_weather", '{"city": "Oslo"}')])
            assert client.request_weather_call(stream=False) == expected
            assert client.request_weather_call(stream=True) == expected
            assert client.get_metric("spec_decode_num_accepted_tokens_total") > 0
        prompt = engine.store_script(
            f"Yes.</think>[S][C]functions.order:0[A]{VALID_ARGUMENTS}[/C][/S]"
        )
        with contextlib.closing(ChatClient(engine.url, prompt)) as client:
            for constraint in CONSTRAINTS:
                assert client.count_outcomes(constraint, request_count=4) == {"valid": 4}
