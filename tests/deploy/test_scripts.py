"""Test the pipeline scripts with a fake docker and podman that record their calls."""

import json
import os
import re
import sys

import pytest

from tests.deploy.helpers import get_dockerfile_default, run_command, run_deploy_script

FAKE_ENGINE = f"""#!{sys.executable} -IS
import json, os, sys
arguments = sys.argv[1:]
files = [argument.partition(",src=") for argument in arguments if ",src=" in argument]
call = {{
    "arguments": arguments,
    "stdin": sys.stdin.read() if "--password-stdin" in arguments else "",
    "secrets": {{name: open(path).read() for name, _, path in files}},
    "config": os.environ.get("DOCKER_CONFIG"),
}}
with open(os.environ["CALLS"], "a") as log:
    print(json.dumps(call), file=log)
print(os.environ.get("IMAGE_ID", "sha256:1") if arguments[0] == "image" else "output")
sys.exit(os.environ.get("FAIL_ON", "\\0") in " ".join(arguments))
"""
UNSAFE_VALUES = [
    "x; touch {marker}",
    "$(touch {marker})",
    "`touch {marker}`",
    "x' \"y",
    "x\n--privileged",
    "--output=/x",
    "*",
]


@pytest.fixture
def env(tmp_path):
    for name in ("docker", "podman"):
        (tmp_path / name).write_text(FAKE_ENGINE)
        (tmp_path / name).chmod(0o755)
    (tmp_path / "calls").touch()
    return {
        "PATH": f"{tmp_path}:{os.environ['PATH']}",
        "CALLS": str(tmp_path / "calls"),
        "REPORTS": str(tmp_path / "my reports"),
        "DEVICES": str(tmp_path),
        "REGISTRY": "registry.invalid:5000/team",
        "TAG": "1.0",
    }


def read_calls(env, subcommand=None):
    with open(env["CALLS"]) as log:
        return [call for call in map(json.loads, log) if subcommand in (None, call["arguments"][0])]


@pytest.mark.parametrize("engine", ["docker", "podman"])
def test_build_verify_push(engine, env):
    secrets = {"HF_TOKEN": "hf_dummy", "REGISTRY_PASSWORD": "p'a \"ss $x"}
    env |= {
        "ENGINE": engine,
        "BASE_IMAGE": "base@sha256:ab",
        "GPU_ARCH": "gfx950",
        "REGISTRY_USER": "-robot$1",
        **secrets,
    }
    output = ""
    for name in ("build", "verify", "push"):
        process = run_deploy_script(name, env)
        output += process.stdout + process.stderr

    image = "registry.invalid:5000/team/kimi-mi300x:1.0"
    (build,), (login,), (push,) = (
        read_calls(env, subcommand) for subcommand in ("build", "login", "push")
    )
    assert {image, "BASE_IMAGE=base@sha256:ab", "id=hf_token,env=HF_TOKEN"} <= {*build["arguments"]}
    assert "GPU_ARCH=gfx950" in build["arguments"]
    assert login["arguments"][1:] == [
        "--username=-robot$1",
        "--password-stdin",
        "registry.invalid:5000",
    ]
    assert login["stdin"] == secrets["REGISTRY_PASSWORD"]
    assert push["arguments"] == ["push", image]
    assert login["config"] == push["config"]
    assert not os.path.exists(login["config"])
    exposed_text = output + " ".join(
        argument for call in read_calls(env) for argument in call["arguments"]
    )
    assert not [secret for secret in secrets.values() if secret in exposed_text]


@pytest.mark.parametrize(
    "name",
    [
        "ENGINE",
        "REGISTRY",
        "IMAGE",
        "TAG",
        "BASE_IMAGE",
        "DRAFT_MODEL",
        "DRAFT_REVISION",
        "GPU_ARCH",
    ],
)
@pytest.mark.parametrize("stage", ["build", "verify", "push"])
def test_rejects_unsafe_setting(stage, name, env, tmp_path):
    for value in UNSAFE_VALUES:
        process = run_deploy_script(
            stage, env | {name: value.format(marker=tmp_path / "ran")}, check=False
        )
        assert process.returncode == 2
        assert process.stderr.startswith(f"error: {name} is ")
    assert not read_calls(env)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("value", [*UNSAFE_VALUES, "https://user:it's@index.invalid/simple?a&b\\"])
def test_network_settings_are_quoted(value, env, tmp_path):
    value = value.format(marker=tmp_path / "ran")
    run_deploy_script("build", env | {"PIP_INDEX_URL": value})
    settings = read_calls(env, "build")[0]["secrets"]["id=network"]
    assert run_command("sh", "-c", settings + 'printf %s "$PIP_INDEX_URL"').stdout == value
    assert not (tmp_path / "ran").exists()


def test_build_pulls_only_remote_base(env):
    run_deploy_script("build", env)
    assert [call["arguments"][0] for call in read_calls(env)] == ["pull", "build"]
    assert read_calls(env, "pull")[0]["arguments"] == ["pull", get_dockerfile_default("BASE_IMAGE")]
    run_deploy_script("build", env | {"BASE_IMAGE": "localhost/ours"})
    assert (len(read_calls(env, "pull")), len(read_calls(env, "build"))) == (1, 2)
    assert (
        "cannot pull" in run_deploy_script("build", env | {"FAIL_ON": "pull"}, check=False).stderr
    )
    assert len(read_calls(env, "build")) == 2


def test_default_tag_is_unique_and_stable(env, tmp_path):
    (tmp_path / "git").write_text("#!/bin/sh\necho 0123456789ab\n")
    (tmp_path / "git").chmod(0o755)
    nightly = {"BASE_IMAGE": "vllm/vllm-openai-rocm:nightly"}
    other_base_images = [
        "mirror:5000/vllm:nightly",
        f"vllm@sha256:{'a' * 64}",
        f"vllm:{'v' * 128}",
        "",
    ]
    settings = [
        nightly,
        nightly | {"IMAGE_ID": "sha256:tomorrow"},
        nightly | {"DRAFT_MODEL": "none"},
    ]
    settings += [{"BASE_IMAGE": image} for image in other_base_images]
    for overrides in settings:
        for stage in ("build", "verify", "push"):
            run_deploy_script(stage, env | {"TAG": ""} | overrides)
    built_images = [call["arguments"][-2] for call in read_calls(env, "build")]
    assert [call["arguments"][1] for call in read_calls(env, "push")] == built_images
    tags = [image.rpartition(":")[2] for image in built_images]
    assert len(set(tags)) == len(settings)
    assert all(re.fullmatch(r"\w[\w.-]{,127}", tag) for tag in tags)
    assert re.fullmatch(r"0123456789ab-nightly-[0-9a-f]{8}", tags[0])


def test_verify_uses_gpu_if_present(env, tmp_path):
    assert "without a GPU" in run_deploy_script("verify", env).stderr
    assert "--device" not in read_calls(env, "run")[-1]["arguments"]
    (tmp_path / "kfd").touch()
    (tmp_path / "dri").mkdir()
    run_deploy_script("verify", env)
    assert {f"{tmp_path}/kfd", f"{tmp_path}/dri"} <= {*read_calls(env, "run")[-1]["arguments"]}


def test_failed_verify_keeps_reports_and_blocks_push(env):
    run_deploy_script("verify", env)
    assert (
        run_deploy_script("verify", env | {"FAIL_ON": "kpatch verify"}, check=False).returncode == 1
    )
    reports = ["fingerprint", "kpatch-short.diff", "kpatch-verify.xml", "kpatch.diff"]
    assert sorted(os.listdir(env["REPORTS"])) == reports
    assert "has not passed verification" in run_deploy_script("push", env, check=False).stderr
    assert not read_calls(env, "push")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"IMAGE_ID": "sha256:rebuilt"}, "has not passed verification"),
        ({"REGISTRY": ""}, "REGISTRY is not set"),
        ({"REGISTRY": "team"}, "REGISTRY is 'team'"),
        ({"REGISTRY_USER": "robot"}, "REGISTRY_PASSWORD is not"),
        ({"FAIL_ON": "image inspect"}, "Run deploy/build"),
    ],
)
def test_push_preconditions(overrides, message, env):
    run_deploy_script("verify", env)
    process = run_deploy_script("push", env | overrides, check=False)
    assert process.returncode == 2
    assert message in process.stderr
    assert not read_calls(env, "push")
