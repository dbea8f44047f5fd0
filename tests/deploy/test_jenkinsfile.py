"""Tests of the Jenkinsfile, which Groovy runs with fake pipeline steps."""

import json
import os
from pathlib import Path

import pytest

from tests.deploy.helpers import find_executable, run_command
from tests.support import REPOSITORY

pytestmark = [pytest.mark.xdist_group("jenkinsfile"), pytest.mark.long]
SHELL_INJECTION = 'x\'; touch "spliced" $(id) `id`'
SETTINGS = ("REGISTRY", "IMAGE", "TAG", "BASE_IMAGE", "DRAFT_MODEL", "DRAFT_REVISION", "ENGINE")
SETTINGS += ("GPU_ARCH",)
TIMER = {"causes": ["hudson.triggers.TimerTrigger$TimerTriggerCause"]}
CREDENTIALS = ("HF_CREDENTIALS_ID", "REGISTRY_CREDENTIALS_ID")


@pytest.fixture(scope="module")
def recordings():
    all_parameters = {name: f"{name} {SHELL_INJECTION}" for name in SETTINGS + CREDENTIALS}
    mirror = {**TIMER, "NIGHTLY_BASE_IMAGE": "mirror/vllm:nightly"}
    parameters = {
        "empty": {},
        "full": all_parameters,
        "nightly": all_parameters | TIMER,
        "mirror": mirror,
    }
    java_home = str(Path(find_executable("java")).resolve().parents[1])
    recorder, jenkinsfile = (
        Path(__file__).with_name("record_pipeline.groovy"),
        REPOSITORY / "Jenkinsfile",
    )
    command = (find_executable("groovy"), recorder, jenkinsfile, json.dumps([*parameters.values()]))
    results = json.loads(run_command(*command, env={"JAVA_HOME": java_home}).stdout)
    return dict(zip(parameters, results, strict=True))


def get_step_arguments(recording, name):
    return [step["values"][0] for step in recording["steps"] if step["name"] == name]


def test_stage_order_and_scripts(recordings):
    assert get_step_arguments(recordings["full"], "stage") == [
        "Checkout",
        "Build",
        "Verify",
        "Push",
    ]
    scripts = get_step_arguments(recordings["full"], "sh")
    assert scripts == ["deploy/build", "deploy/verify", "deploy/push"]
    assert all(os.access(REPOSITORY / script, os.X_OK) for script in scripts)


def test_parameters_are_not_interpolated(recordings):
    recording = recordings["full"]
    assert not [step for step in recording["steps"] if step["interpolated"]]
    assert recording["environment"] == {name: f"{name} {SHELL_INJECTION}" for name in SETTINGS}
    declared = get_step_arguments(recording, "string") + get_step_arguments(recording, "choice")
    names = {parameter["name"] for parameter in declared if "name" in parameter}
    assert names == {*SETTINGS, *CREDENTIALS, "NIGHTLY_BASE_IMAGE"}


def test_credentials_are_bound_per_stage(recordings):
    ([token], [login]) = get_step_arguments(recordings["full"], "withCredentials")
    assert token["string"] == [
        {"credentialsId": f"HF_CREDENTIALS_ID {SHELL_INJECTION}", "variable": "HF_TOKEN"}
    ]
    assert login["usernamePassword"] == [
        {
            "credentialsId": f"REGISTRY_CREDENTIALS_ID {SHELL_INJECTION}",
            "usernameVariable": "REGISTRY_USER",
            "passwordVariable": "REGISTRY_PASSWORD",
        }
    ]


def test_default_parameters_skip_push(recordings):
    assert get_step_arguments(recordings["empty"], "sh") == ["deploy/build", "deploy/verify"]
    assert get_step_arguments(recordings["empty"], "withCredentials") == [[]]
    assert set(recordings["empty"]["environment"].values()) == {""}


def test_publishes_reports(recordings):
    assert get_step_arguments(recordings["empty"], "junit") == ["reports/kpatch-verify.xml"]
    artifacts = get_step_arguments(recordings["empty"], "archiveArtifacts")[0]["artifacts"]
    assert {"reports/kpatch.diff", "reports/kpatch-short.diff"} <= set(artifacts.split(","))


def test_nightly_run_verifies_without_push(recordings):
    recording = recordings["nightly"]
    assert get_step_arguments(recording, "cron") == ["H 3 * * *"]
    assert get_step_arguments(recording, "sh") == ["deploy/build", "deploy/verify"]
    settings = [recording["environment"][name] for name in ("BASE_IMAGE", "REGISTRY", "TAG")]
    assert settings == ["vllm/vllm-openai-rocm:nightly", "", ""]
    assert recordings["mirror"]["environment"]["BASE_IMAGE"] == "mirror/vllm:nightly"
