"""Test the documented Kubernetes manifest, and the rollout commands against `vllm serve`."""

import os
import sys
from pathlib import Path

import kubernetes_validate
import pytest
import yaml

from tests.deploy.helpers import get_code_block, get_default_release, run_command
from tests.harness.real_engine import RealEngine
from tests.kpatch.helpers import run_cli_json
from tests.support import copy_release

pytestmark = pytest.mark.long

DEPLOYMENT, SERVICE = yaml.safe_load_all(get_code_block("Kubernetes", "yaml"))
# The fake `kubectl exec` runs the command locally with the pod's API key, and replaces the
# service's URL with the test server's.
FAKE_KUBECTL = """#!/bin/bash
echo "$1 $2" >> calls
[ "$1" = exec ] || exit 0
shift 3
VLLM_API_KEY=$POD_KEY exec "${@/#$SERVICE_URL/$SERVER_URL}"
"""


def get_server_container():
    (container,) = DEPLOYMENT["spec"]["template"]["spec"]["containers"]
    return container


def test_manifest_is_valid_and_consistent():
    for resource in (DEPLOYMENT, SERVICE):
        kubernetes_validate.validate(resource, kubernetes_validate.latest_version(), strict=True)
    pod = DEPLOYMENT["spec"]["template"]
    assert SERVICE["spec"]["selector"] == pod["metadata"]["labels"]
    mounts = [volume["name"] for volume in get_server_container()["volumeMounts"]]
    assert mounts == [volume["name"] for volume in pod["spec"]["volumes"]]
    gpus = get_server_container()["resources"]["limits"]["amd.com/gpu"]
    assert f"--tensor-parallel-size={gpus}" in get_server_container()["args"]


def test_rollout_commands_check_fingerprint(tmp_path):
    root = copy_release(get_default_release(), tmp_path / "site")
    fingerprint = run_cli_json("apply", "--path", root)["fingerprint"]
    (tmp_path / "kubectl").write_text(FAKE_KUBECTL)
    (tmp_path / "kubectl").chmod(0o755)
    (tmp_path / "reports").mkdir()
    name, (port,) = SERVICE["metadata"]["name"], SERVICE["spec"]["ports"]
    service_url, commands = f"http://{name}:{port['port']}", get_code_block("Kubernetes", "sh")
    assert f"--url {service_url} " in commands

    def run_rollout(engine, expected_fingerprint):
        (tmp_path / "reports/fingerprint").write_text(f"{expected_fingerprint}\n")
        env = {
            "PATH": os.pathsep.join([str(tmp_path), str(Path(sys.executable).parent), os.defpath]),
            "POD_KEY": "dummy",
            "SERVICE_URL": service_url,
            "SERVER_URL": engine.url,
        }
        return run_command("bash", "-euc", f'cd "$0"\n{commands}', tmp_path, env=env, check=False)

    with RealEngine(get_default_release(), root, drafts=3, api_key="dummy") as engine:
        matching, mismatching = (
            run_rollout(engine, fingerprint),
            run_rollout(engine, "0" * len(fingerprint)),
        )
    assert matching.returncode == 0, matching.stdout + matching.stderr
    assert mismatching.returncode == 1
    assert fingerprint in mismatching.stdout
    deployment = f"deployment/{DEPLOYMENT['metadata']['name']}"
    calls = (tmp_path / "calls").read_text().splitlines()
    assert calls == ["apply -f", "rollout status", f"exec {deployment}"] * 2 + ["rollout undo"]
