"""Run the tests in in_vllm/ on patched releases."""

import os
import subprocess
from pathlib import Path

import pytest

from kpatch.paths import get_cache_directory
from tests.support import (
    REPOSITORY,
    build_vllm_environment,
    copy_release,
    get_vllm_python,
    get_warm_python_command,
    run_kpatch,
    run_uv,
)

pytestmark = pytest.mark.first
TEST_DIRECTORY = Path(__file__).with_name("in_vllm")
OFFLINE_MODULES = ("prompts", "detokenizer", "detection")
HISTORY_MODULES = ("history_cache", "locality")
TRANSFORMERS_4 = ("transformers==4.57.6", "huggingface_hub==0.36.0", "tokenizers==0.22.1")


def run_tests(version, directory, module_names, extra_paths=(), **variables):
    root = copy_release(version, directory / "release")
    selection = (
        "--skip=cache-kernels" if "history_cache" in module_names else "--only=kimi-tokenizer"
    )
    apply_process = run_kpatch("apply", "--path", root, selection)
    assert apply_process.returncode == 0, apply_process.stderr
    python = [get_vllm_python(version)] if extra_paths else get_warm_python_command(version)
    command = [*python, "-m", "pytest", "-q", "-p", "no:cacheprovider"]
    command += [f"--confcutdir={TEST_DIRECTORY}", f"--basetemp={directory / 'pytest'}"]
    command += [TEST_DIRECTORY / f"test_{name}.py" for name in module_names]
    python_path = os.pathsep.join(map(str, [*extra_paths, root, REPOSITORY / "tests" / "harness"]))
    env = {
        **build_vllm_environment(root),
        "PYTHONPATH": python_path,
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }
    process = subprocess.run(command, cwd=root, env=env | variables, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout[-8000:] + process.stderr[-4000:]
    assert "skipped" not in process.stdout.splitlines()[-1], process.stdout


@pytest.mark.parametrize("version", ["0.19.1", "0.36.0"])
def test_with_fake_tokenizer(version, tmp_path):
    module_names = ["serving", "images", "check", "cache"]
    if version != "0.19.1":  # kimi-tokenizer does not install this module there
        module_names.append("id_arrays")
    run_tests(version, tmp_path, [*OFFLINE_MODULES, *module_names])


@pytest.mark.parametrize("version", ["0.19.1", "0.36.0"])
def test_history_cache(version, tmp_path):
    run_tests(version, tmp_path, HISTORY_MODULES)


@pytest.mark.long
def test_with_transformers_4(tmp_path):
    """Releases before 0.19.1 require transformers 4, whose tokenizer classes are different."""
    package_directory = get_cache_directory() / "envs" / "transformers-4"
    if not (package_directory / ".ready").exists():
        python = get_vllm_python("0.18.0")
        run_uv(
            "pip",
            "install",
            "--python",
            python,
            "--target",
            package_directory,
            "--no-deps",
            *TRANSFORMERS_4,
        )
        (package_directory / ".ready").touch()
    run_tests("0.18.0", tmp_path, [*OFFLINE_MODULES, "serving"], extra_paths=[package_directory])


@pytest.mark.reference
@pytest.mark.long
@pytest.mark.parametrize("version", ["0.19.1", "0.36.0"])
def test_with_reference_tokenizer(version, kimi_model, tmp_path):
    module_names = ["prompts", "detokenizer", "fake_tokenizer"]
    run_tests(version, tmp_path, module_names, KIMI_TOKENIZER=str(kimi_model))


@pytest.mark.reference
@pytest.mark.long
@pytest.mark.parametrize("version", ["0.19.1", "0.36.0"])
def test_history_cache_with_reference_formats(version, kimi_model, reference, tmp_path):
    k3_files = ("tokenization_kimi.py", "encoding_k3.py", "encoding_k3.py.first", "tiktoken.model")
    run_tests(
        version,
        tmp_path,
        ["history_cache"],
        KIMI_TOKENIZER=str(kimi_model),
        KIMI_K2_6_TEMPLATE=str(reference("kimi-k2.6", "chat_template.jinja")),
        KIMI_K3_TOKENIZER=str(reference("kimi-k3", *k3_files)),
    )
