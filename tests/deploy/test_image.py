"""Test Dockerfile.mi300x, which buildah builds through the pipeline scripts."""

import http.server
import json
import os
import secrets
import threading
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest

from tests.deploy.base_image import build_base_image
from tests.deploy.helpers import (
    copy_checkout,
    create_buildah_store,
    get_code_block,
    get_default_release,
    get_dockerfile_default,
    get_required_patches,
    run_buildah,
    run_command,
    run_deploy_script,
)
from tests.kpatch.stacks.rebase_fixture import make_git_diff, read_release_file, write_file
from tests.support import get_vllm_python

pytestmark = [pytest.mark.xdist_group("image"), pytest.mark.long]
BASE, IMAGE = "localhost/base", "localhost/kimi-mi300x:test"
TOKEN = f"hf_dummy{secrets.token_hex(12)}"
CUSTOM_PATCH = '''"""A custom patch."""

EDITS = UPSTREAM = REMOVE_WHEN = "An example."


def edit(tree):
    tree.module("{path}").append("TEAM = 'ours'")
'''


@pytest.fixture(scope="module")
def base_image(tmp_path_factory):
    store = tmp_path_factory.mktemp("store")
    with create_buildah_store(store) as env:
        yield SimpleNamespace(
            env=build_base_image(env, get_vllm_python(get_default_release()), BASE), store=store
        )


@pytest.fixture(scope="module")
def image_build(base_image, tmp_path_factory):
    checkout = copy_checkout(tmp_path_factory.mktemp("checkout"))
    (checkout / "kpatch.toml").write_text('skip = ["length-flush"]')
    # With a Python patch, every command would plan all patches again. The other builds have one.
    source = read_release_file("vllm/version.py", get_default_release())
    team_diff = make_git_diff("vllm/version.py", source, f"{source}TEAM = 'ours'\n")
    write_file(checkout, "vllm-patches/team.patch", team_diff)

    env = base_image.env | {
        "BASE_IMAGE": BASE,
        "DRAFT_MODEL": "HuggingFaceTB/SmolLM2-135M-Instruct",
        "HF_TOKEN": TOKEN,
        "TAG": "test",
        "DEVICES": str(checkout),
    }
    process = run_deploy_script("build", env, checkout=checkout)
    return SimpleNamespace(
        env=env,
        checkout=checkout,
        store=base_image.store,
        log=process.stdout + process.stderr,
        container=run_buildah(env, "from", "--pull-never", IMAGE),
    )


def run_in_image(image_build, *command):
    return run_buildah(image_build.env, "run", image_build.container, "--", *command)


def test_image_is_patched_for_gfx942(image_build):
    config = json.loads(run_buildah(image_build.env, "inspect", "--type=image", IMAGE))["OCIv1"][
        "config"
    ]
    assert config["Entrypoint"] == ["vllm", "serve"]
    assert "PYTORCH_ROCM_ARCH=gfx942" in config["Env"]
    assert not [entry for entry in config["Env"] if entry.startswith("KPATCH_STRICT_TOOLS=")]
    status = json.loads(run_in_image(image_build, "kpatch", "status", "--json"))
    patches = {patch["id"]: patch for patch in status["patches"]}
    applied = {name for name, patch in patches.items() if patch["status"] == "applied"}
    assert applied == {*get_required_patches(), "team"} - {"length-flush"}
    libraries = [name for name in patches["cache-kernels"]["files"] if "gfx" in name]
    assert ["gfx942" in name for name in libraries] == [True]
    assert run_in_image(image_build, "cat", "/opt/kpatch/fingerprint") == status["fingerprint"]


def test_verify_passes_and_writes_reports(image_build):
    run_deploy_script("verify", image_build.env, checkout=image_build.checkout)
    reports = Path(image_build.env["REPORTS"])
    cases = list(ElementTree.parse(reports / "kpatch-verify.xml").iter("testcase"))
    outcomes = {case.get("name"): {child.tag for child in case} - {"system-out"} for case in cases}
    assert outcomes.pop("aiter-causal") == outcomes.pop("length-flush") == {"skipped"}
    assert outcomes.keys() > {"fingerprint", "imports", "cache-kernels"}
    assert not any(outcomes.values())
    diff = (reports / "kpatch.diff").read_text()
    assert "+++ b/vllm/v1/attention/backends/rocm_aiter_fa.py" in diff
    assert (reports / "verified-image").exists()


def test_verify_fails_on_unpatched_image(image_build):
    env = image_build.env | {"IMAGE": BASE, "TAG": "latest"}
    assert run_deploy_script("verify", env, check=False).returncode != 0
    assert not Path(env["REPORTS"], "verified-image").exists()


def test_base_packages_are_unchanged(image_build):
    script = (
        "from importlib.metadata import distributions\n"
        "print(sorted((dist.name, dist.version) for dist in distributions()))"
    )
    stock = run_command(get_vllm_python(get_default_release()), "-I", "-c", script).stdout.strip()
    assert run_in_image(image_build, "python3", "-c", script) == stock


def test_draft_has_only_required_files(image_build):
    files = run_in_image(image_build, "ls", "-A", "/opt/draft-models/SmolLM2-135M-Instruct").split()
    assert {"config.json", "model.safetensors"} <= set(files)
    assert not {".cache", "onnx"} & set(files)


def test_token_is_not_stored_or_logged(image_build):
    """Search buildah's storage, which has the unpacked layers and the history of every stage."""

    def find_files_containing(text):
        options = ("--recursive", "--files-with-matches", "--fixed-strings", "--devices=skip")
        return run_command("grep", *options, text, image_build.store, check=False).stdout.split()

    matches = find_files_containing("SmolLM2-135M-Instruct")
    assert [path for path in matches if "/opt/draft-models/" in path], "the search misses layers"
    assert [path for path in matches if "-images/" in path], "the search misses histories"
    assert find_files_containing(TOKEN) == []
    assert TOKEN not in image_build.log


def test_rejected_token_fails_build(image_build):
    authorization_headers = set()

    class ForbiddenHandler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            authorization_headers.add(self.headers["Authorization"])
            self.send_error(403)

    with http.server.HTTPServer(("127.0.0.1", 0), ForbiddenHandler) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        gated_model_env = {
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
            "DRAFT_MODEL": "team/gated",
        }
        process = run_deploy_script(
            "build", image_build.env | gated_model_env, check=False, checkout=image_build.checkout
        )
        hub.shutdown()
    assert f"Bearer {TOKEN}" in authorization_headers
    assert process.returncode != 0
    assert "cannot fetch the draft model 'team/gated'" in process.stderr
    assert TOKEN not in process.stdout + process.stderr


def test_bad_patch_fails_after_cached_draft_layer(image_build):
    write_file(image_build.checkout, "vllm-patches/bad.py", CUSTOM_PATCH.format(path="moved.py"))
    process = run_deploy_script(
        "build", image_build.env | {"TAG": "bad"}, check=False, checkout=image_build.checkout
    )
    assert process.returncode != 0
    assert "vllm/moved.py" in process.stdout + process.stderr
    assert "Using cache" in process.stdout.partition("fetch_draft.py")[2].partition("STEP")[0]
    assert ":bad" not in run_buildah(image_build.env, "images", "--format={{.Name}}:{{.Tag}}")


def build_base_with_package_index(env):
    """Commit a base image that uses this machine's package index, and return its id."""
    container = run_buildah(env, "from", "--pull-never", BASE)
    variables = {name: os.environ[name] for name in ["PIP_INDEX_URL"] if name in os.environ}
    if bundle := os.environ.get("SSL_CERT_FILE"):
        run_buildah(env, "copy", container, os.path.realpath(bundle), "/etc/ca_bundle")
        names = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "PIP_CERT")
        variables |= dict.fromkeys(names, "/etc/ca_bundle")
    for name, value in variables.items():
        run_buildah(env, "config", f"--env={name}={value}", container)
    return run_buildah(env, "commit", "--rm", "--disable-compression", container, "localhost/team")


def test_documented_dockerfile_builds(base_image, tmp_path):
    text = get_code_block("Your own Dockerfile", "dockerfile")
    assert text.startswith(f"FROM {get_dockerfile_default('BASE_IMAGE')}\n")
    (tmp_path / "Dockerfile").write_text(text)
    copy_checkout(tmp_path / "kpatch")
    (tmp_path / "kpatch.toml").write_text(get_code_block("Your own Dockerfile", "toml"))
    (tmp_path / "vllm-patches").mkdir()
    (tmp_path / "vllm-patches/team.py").write_text(CUSTOM_PATCH.format(path="version.py"))
    team_image = build_base_with_package_index(base_image.env)
    run_buildah(base_image.env, "build", f"--from={team_image}", "--tag=localhost/own", tmp_path)
    container = run_buildah(base_image.env, "from", "--pull-never", "localhost/own")
    status = json.loads(
        run_buildah(base_image.env, "run", container, "--", "kpatch", "status", "--json")
    )
    applied = {patch["id"] for patch in status["patches"] if patch["status"] == "applied"}
    assert applied == {*get_required_patches(), "team"}
    shell_command = "cat /opt/kpatch/fingerprint; echo ${KPATCH_STRICT_TOOLS-unset}"
    output = run_buildah(base_image.env, "run", container, "--", "sh", "-c", shell_command)
    assert output.split() == [status["fingerprint"], "unset"]
