"""Fixtures that run real clients against a patched server."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.kpatch.helpers import run_cli
from tests.support import (
    ENVIRONMENTS,
    REPOSITORY,
    build_vllm_environment,
    copy_release,
    get_vllm_python,
)

UNSHARE_NETWORK = ["unshare", "--user", "--map-root-user", "--net"]


@pytest.fixture(
    scope="session",
    params=[
        pytest.param(version, marks=pytest.mark.xdist_group(f"clients-{version}"))
        for version in ENVIRONMENTS
    ],
)
def release(request):
    return request.param


@pytest.fixture(scope="session")
def client_runner(release, tmp_path_factory):
    """Return a function that runs a client in a network namespace with only a patched server."""
    root = copy_release(release, tmp_path_factory.mktemp("clients"))
    run_cli("apply", "--path", root, "--skip=cache-kernels")
    python_path = os.pathsep.join([str(root), str(REPOSITORY / "tests" / "harness")])
    log_path = root / "server.log"
    with (
        log_path.open("w") as log_file,
        subprocess.Popen(
            [*UNSHARE_NETWORK, get_vllm_python(release), Path(__file__).with_name("host.py")],
            env={
                **build_vllm_environment(root),
                "PYTHONPATH": python_path,
                "VLLM_ENABLE_RESPONSES_API_STORE": "1",
            },
            cwd=root,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log_file,
            text=True,
        ) as host,
    ):

        def run_client(**description):
            print(json.dumps(description), file=host.stdin, flush=True)
            result = json.loads(host.stdout.readline() or "null")
            assert result and result["status"] == 0, log_path.read_text()[-4000:]
            return json.loads(result["stdout"].splitlines()[-1]), result["prompts"]

        yield run_client
        host.kill()
