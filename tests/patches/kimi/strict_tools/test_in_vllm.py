"""Run the tests in in_vllm/ on the oldest and the newest llguidance that vLLM installs."""

import os
import subprocess
from pathlib import Path

import pytest

from tests.patches.kimi.on_engine.builders import patch_release
from tests.support import REPOSITORY, build_vllm_environment, get_warm_python_command

TEST_DIRECTORY = Path(__file__).with_name("in_vllm")
HELPER_DIRECTORIES = (REPOSITORY / "tests/harness", TEST_DIRECTORY.parent.with_name("on_engine"))


@pytest.mark.long
@pytest.mark.parametrize("version", ["0.36.0", "0.19.1"])
def test_masks(version, tmp_path):
    root = patch_release(version, tmp_path / "release", "kimi-strict-tools")
    command = [*get_warm_python_command(version), "-m", "pytest", "-q", "-p", "no:cacheprovider"]
    command += [f"--confcutdir={TEST_DIRECTORY}", TEST_DIRECTORY]
    path = os.pathsep.join(map(str, [root, *HELPER_DIRECTORIES]))
    env = {
        **build_vllm_environment(root),
        "PYTHONPATH": path,
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }
    process = subprocess.run(command, cwd=root, env=env, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout[-8000:] + process.stderr[-4000:]
