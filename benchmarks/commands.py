"""Measure the CPU time of each kpatch command against a baseline that does the minimum work.

.venv/bin/python -m benchmarks.commands [RELEASE ...]
"""

import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from kpatch.diffs.writer import FileRevision, format_section
from tests.support import OFFLINE, copy_release, get_vllm_python

KPATCH = str(Path(sys.executable).with_name("kpatch"))
PARSE_AND_PRINT_SCRIPT = """
import sys, libcst
for path in sys.argv[1:]:
    libcst.parse_module(open(path, "rb").read()).bytes
"""
IMPORT_SCRIPT = "import importlib, sys; [importlib.import_module(name) for name in sys.argv[1:]]"
CACHE_NAME = "kpatch-cache"
Command = Sequence[object]


def measure_command(command: Command, directory: Path) -> tuple[float, int]:
    """Run `command` in `directory`. Return its CPU time in seconds and its peak memory in MB."""
    environment = {**os.environ, **OFFLINE, "KPATCH_CACHE": str(directory / CACHE_NAME)}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    devnull = subprocess.DEVNULL
    process = subprocess.Popen(
        list(map(str, command)), cwd=directory, env=environment, stdout=devnull, stderr=devnull
    )
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise SystemExit(f"the command {command} exited with code {process.returncode}")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss // 1024


def compare_commands(
    label: str,
    command: Command,
    baseline: Command,
    directory: Path,
    round_count: int,
    reset: Callable[[], object] = lambda: None,
) -> None:
    """Run `baseline` and `command` alternately, and print the ratio of their median CPU times.

    `reset` is called before each round.
    """
    pairs = []
    for _ in range(round_count + 1):
        reset()
        pairs.append((measure_command(baseline, directory), measure_command(command, directory)))
    # Discard the first round, which only fills the bytecode and page caches.
    del pairs[0]
    baseline_seconds, command_seconds = (
        statistics.median(pair[index][0] for pair in pairs) for index in (0, 1)
    )
    peak_memory = max(pair[1][1] for pair in pairs)
    print(
        f"  {label:<26}{command_seconds:7.3f} s / {baseline_seconds:7.3f} s = "
        f"{command_seconds / baseline_seconds:.2f}  peak {peak_memory} MB"
    )


def write_stack(root: Path, diff_count: int) -> Path:
    """Write `diff_count` diffs for the vLLM in `root`, five per file. Return their directory."""
    directory = root / f"stack-{diff_count}"
    directory.mkdir()
    paths = sorted(root.glob("vllm/model_executor/models/[d-z]*.py"))
    contents = {path: path.read_bytes() for path in paths[: diff_count // 5]}
    for index in range(diff_count):
        path = paths[index % len(contents)]
        before = contents[path]
        contents[path] = before + b"\n\ndef get_value_%d():\n    return %d\n" % (index, index)
        revision = FileRevision.from_contents(str(path.relative_to(root)), before, contents[path])
        (directory / f"{index:03}.patch").write_bytes(format_section(revision))
    return directory


def benchmark_stacks(root: Path) -> None:
    """Compare each command's unchanged second run with its first, on an unpatched install."""

    def clear_cache() -> None:
        shutil.rmtree(root / CACHE_NAME / "plans", ignore_errors=True)

    for diff_count in (0, 10, 100):
        options = ["--patches", write_stack(root, diff_count)] if diff_count else []
        for name in ("status", "diff"):
            command = [KPATCH, name, "--path", root, *options]
            label = f"second {name}, {diff_count} diffs"
            compare_commands(label, command, command, root, 3, clear_cache)


def benchmark_release(release: str, root: Path) -> None:
    print(f"vLLM {release}")
    benchmark_stacks(root)
    python = get_vllm_python(release)
    target_options = ["--path", root, "--python", python]
    apply_command = [KPATCH, "apply", *target_options, "--skip", "cache-kernels"]

    def list_patched_files(*options: str) -> list[str]:
        status_json = subprocess.check_output(
            [KPATCH, "status", "--json", *map(str, target_options), *options]
        )
        files = {name for patch in json.loads(status_json)["patches"] for name in patch["files"]}
        return sorted(
            (name for name in files if name.endswith(".py")), key=lambda name: "_kpatch" in name
        )

    edited_files = [
        name for name in list_patched_files("--skip", "cache-kernels") if "_kpatch" not in name
    ]
    parse_command = [sys.executable, "-c", PARSE_AND_PRINT_SCRIPT, *edited_files]
    compare_commands(
        "first apply",
        apply_command,
        parse_command,
        root,
        7,
        lambda: measure_command([KPATCH, "revert", *target_options], root),
    )

    measure_command([KPATCH, "apply", *target_options, "--arch", "host"], root)
    import_click_command = [sys.executable, "-c", "import click"]
    compare_commands(
        "second apply", [KPATCH, "apply", *target_options], import_click_command, root, 41
    )
    compare_commands("status", [KPATCH, "status", *target_options], import_click_command, root, 41)

    modules = [
        name[:-3].removesuffix("/__init__").replace("/", ".") for name in list_patched_files()
    ]
    compare_commands(
        "verify",
        [KPATCH, "verify", *target_options],
        [python, "-c", IMPORT_SCRIPT, *modules],
        root,
        3,
    )


if __name__ == "__main__":
    for version in sys.argv[1:] or ["0.19.1", "0.36.0"]:
        with tempfile.TemporaryDirectory() as temp_directory:
            benchmark_release(version, copy_release(version, temp_directory))
