"""Tests that install kpatch outside the checkout, in each documented way."""

import json
import os
import shutil
import subprocess
import sys
import zipfile

import pytest

from kpatch.paths import list_files
from tests.kpatch.diffs.helpers import run_git
from tests.kpatch.helpers import run_cli_json
from tests.support import REPOSITORY, copy_release, get_vllm_python, run_in_vllm, run_uv

pytestmark = [pytest.mark.xdist_group("package"), pytest.mark.long]


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """Return a new git repository with the working tree's sources and no build artifacts."""
    directory = tmp_path_factory.mktemp("clone")
    for name in ("kpatch", "patches", "kernels"):
        shutil.copytree(REPOSITORY / name, directory / name, ignore=shutil.ignore_patterns("*.pyc"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(REPOSITORY / name, directory)
    run_git(directory, "init", "-q")
    run_git(directory, "add", "-A")
    run_git(directory, "commit", "-qm", "All")
    return directory


@pytest.fixture(scope="module")
def wheel(clone, tmp_path_factory):
    """Return a wheel that `build` creates from the sdist."""
    directory = tmp_path_factory.mktemp("dist")
    subprocess.run([sys.executable, "-m", "build", "-o", directory, clone], check=True)
    return next(directory.glob("*.whl"))


def test_wheel_has_one_complete_package(wheel):
    names = zipfile.ZipFile(wheel).namelist()
    assert {name.split("/")[0].split("-")[0] for name in names} == {"kpatch"}
    for directory, prefix in [("kpatch", ""), ("patches", "patches/"), ("kernels", "kernels/")]:
        assert {f"kpatch/{prefix}{name}" for name in list_files(REPOSITORY / directory)} <= set(
            names
        )
    assert any(name.endswith("/LICENSE") for name in names)


@pytest.mark.parametrize(("source", "installer"), [("wheel", "uv-tool"), ("git-url", "pip")])
def test_installed_package_applies_patches(clone, wheel, tmp_path, source, installer):
    requirement = wheel if source == "wheel" else f"git+file://{clone}"
    tool_directory = tmp_path / "tool"
    if installer == "pip":
        run_uv("venv", "--python", sys.executable, tool_directory)
        pip = [sys.executable, "-m", "pip", "--python", tool_directory / "bin/python"]
        subprocess.run([*pip, "install", "--quiet", "--no-compile", requirement], check=True)
    else:
        uv_variables = {
            "UV_TOOL_DIR": str(tool_directory),
            "UV_TOOL_BIN_DIR": str(tool_directory / "bin"),
        }
        run_uv("tool", "install", "--python", sys.executable, requirement, env=uv_variables)
    root = copy_release("0.19.1", tmp_path / "site")
    options = ["--path", root, "--python", get_vllm_python("0.19.1"), "--arch", "host"]
    # Only one case uses an empty cache. The other reuses the cached kernel build, because the cache
    # key is the content of the sources.
    is_full_test = (source, installer) == ("wheel", "uv-tool")
    environment = {**os.environ, "KPATCH_CACHE": str(tmp_path / "cache")} if is_full_test else None
    command = [tool_directory / "bin/kpatch", "apply", "--json", *options]
    process = subprocess.run(
        command, cwd=tmp_path, env=environment, check=True, stdout=subprocess.PIPE
    )
    checkout_report = run_cli_json("apply", *options)
    assert not checkout_report["changed"]
    assert json.loads(process.stdout)["patches"] == checkout_report["patches"]
    if is_full_test:
        subprocess.run(
            [tool_directory / "bin/kpatch", "verify", *options], cwd=tmp_path, check=True
        )
        # kpatch must not be installed in vLLM's interpreter, which runs the checks and test
        # servers.
        assertion_script = "import importlib.util as u; assert not u.find_spec('kpatch')"
        run_in_vllm("0.19.1", root, "-c", assertion_script)
