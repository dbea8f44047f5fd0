"""Apply a diff to a CUDA source on a copy of the real wheel, with nvcc and without a GPU."""

import difflib
import json
import subprocess
from pathlib import Path

import pytest

from kpatch.environment.wheels import hash_file
from kpatch.native.installation import CHECK
from kpatch.paths import scan_files
from tests.support import get_vllm_python, run_in_vllm, run_kpatch

RELEASE = "0.36.0"
OLD_MESSAGE, NEW_MESSAGE = "src_ptrs must be int64", "src_ptrs has the wrong dtype"
# The test's diff has no context, so that it contains one string of vLLM's source.
DIFF = "".join(
    difflib.unified_diff(
        *([f'{" " * 18}"{message}");\n'] for message in (OLD_MESSAGE, NEW_MESSAGE)),
        *("a/csrc/cache_kernels.cu", "b/csrc/cache_kernels.cu"),
    )
).replace("-1 +1", "-118 +118")


def hash_files(root):
    return {path: hash_file(Path(entry.path)) for path, entry in scan_files(root, "")}


@pytest.mark.long
def test_diff_changes_the_error_of_an_op(tmp_path):
    python, root = get_vllm_python(RELEASE), tmp_path / "site"
    root.mkdir()
    (site_directory,) = python.parent.parent.glob("lib/*/site-packages")
    is_same_device = site_directory.stat().st_dev == root.stat().st_dev
    packages = [site_directory / "vllm", site_directory / f"vllm-{RELEASE}.dist-info"]
    subprocess.run(["cp", "-al" if is_same_device else "-a", *packages, root], check=True)
    original_hashes = hash_files(root)
    (tmp_path / "message.diff").write_text(DIFF)

    def run_command(command, *arguments):
        target = ["--path", root, "--python", python]
        selection = ["--patches", tmp_path / "message.diff", "--only", "message"]
        process = run_kpatch(command, *target, *selection * (command != "revert"), *arguments)
        assert process.returncode == 0, process.stdout + process.stderr
        return process

    run_command("apply", "--arch", "sm_90")
    checks = json.loads(run_command("verify", "--json").stdout)["checks"]
    (result,) = (check for check in checks if check["name"] == CHECK.name)
    assert result["status"] == "passed"
    assert "rebuilt kernels of 14 ops, built for sm_90" in result["detail"]

    script = Path(__file__).with_name("call_rebuilt_op.py")
    process = run_in_vllm(RELEASE, root, script, CHECK.script)
    errors = json.loads(process.stdout.splitlines()[-1])
    assert OLD_MESSAGE in errors["before"]
    assert NEW_MESSAGE in errors["after"]
    assert "CUDA kernel of _C_cache_ops::concat_and_cache_mla" in errors["overridden"]
    assert "kpatch apply --arch sm_80" in errors["other_gpu"]
    assert "Overriding" not in process.stderr

    run_command("revert")
    assert hash_files(root) == original_hashes
