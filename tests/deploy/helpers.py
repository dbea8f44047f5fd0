"""Helpers that run the pipeline scripts, and run buildah with temporary storage."""

import contextlib
import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

from tests.support import REPOSITORY

# These variables are not inherited, because a pipeline that runs the tests may set them.
PIPELINE_VARIABLES = (
    *("ENGINE", "REGISTRY", "IMAGE", "TAG", "BASE_IMAGE", "DRAFT_MODEL", "DRAFT_REVISION"),
    "GPU_ARCH",
    *("HF_TOKEN", "REGISTRY_USER", "REGISTRY_PASSWORD", "REPORTS", "DEVICES"),
)


def run_command(*command, env=None, check=True):
    """Run `command` with the additional variables `env`. If `check`, assert that it succeeds."""
    inherited = {
        name: value for name, value in os.environ.items() if name not in PIPELINE_VARIABLES
    }
    result = subprocess.run(
        list(map(str, command)), env=inherited | (env or {}), capture_output=True, text=True
    )
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result


def run_deploy_script(name, env, check=True, checkout=REPOSITORY):
    return run_command(checkout / "deploy" / name, env=env, check=check)


def run_buildah(env, *arguments):
    return run_command("buildah", *arguments, env=env).stdout.strip()


@contextlib.contextmanager
def create_buildah_store(directory):
    """Yield the environment variables that make buildah and the scripts use `directory`.

    The directory is deleted afterwards.
    """
    config_path = directory / "storage.conf"
    env = {
        "ENGINE": "buildah",
        "BUILDAH_ISOLATION": "chroot",
        "CONTAINERS_STORAGE_CONF": str(config_path),
        "TMPDIR": str(directory),
        "REPORTS": str(directory / "reports"),
    }
    # vfs is the fallback: it works everywhere, but copies the image at every step.
    for driver in ("overlay", "vfs"):
        config_path.write_text(
            f'[storage]\ndriver = "{driver}"\n'
            f'graphroot = "{directory}/{driver}"\nrunroot = "{directory}/{driver}-run"\n'
        )
        if run_command("buildah", "info", env=env, check=False).returncode == 0:
            break
    try:
        yield env
    finally:
        run_buildah(env, "rm", "--all")
        run_buildah(env, "rmi", "--all", "--force")
        shutil.rmtree(directory, ignore_errors=True)


def get_dockerfile_default(argument):
    text = (REPOSITORY / "Dockerfile.mi300x").read_text()
    return text.partition(f"ARG {argument}=")[2].split()[0]


def get_code_block(section, language):
    """Return the first `language` code block after the heading `section` in docs/deployment.md."""
    text = (REPOSITORY / "docs/deployment.md").read_text().partition(f"\n## {section}\n")[2]
    return re.search(rf"```{language}\n(.*?)```", text, re.DOTALL)[1]


def get_required_patches():
    return set(runpy.run_path(str(REPOSITORY / "deploy/fingerprint.py"))["REQUIRED_PATCHES"])


def copy_checkout(directory):
    ignored = shutil.ignore_patterns(".git", ".venv", ".demo", ".*_cache", "__pycache__")
    return shutil.copytree(REPOSITORY, directory, ignore=ignored, dirs_exist_ok=True)


def get_default_release():
    return get_dockerfile_default("BASE_IMAGE").removeprefix("vllm/vllm-openai-rocm:v")


def find_executable(name):
    """Return the path of the program `name`, from the test environment or from PATH."""
    path = shutil.which(name, path=f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    assert path, f"{name} is not installed"
    return path
