"""Measure the CPU time of `rebase` and `matrix` on stacks of 10 and of 100 diffs.

    .venv/bin/python -m benchmarks.stack_size [DIFF_COUNT...]

Each diff edits another file that upstream changed recently, as in `benchmarks.rebase`.
"""

import random
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.rebase import (
    apply_random_edits,
    build_diff,
    find_new_lines,
    is_valid_source,
    read_source,
)
from kpatch.environment.tested_releases import RELEASES

PREVIOUS_RELEASE, OLD_RELEASE, NEW_RELEASE = RELEASES[-3:]


def write_stack(directory: Path, diff_count: int) -> None:
    rng, new_lines = random.Random(1), find_new_lines(PREVIOUS_RELEASE, OLD_RELEASE)
    written_count = 0
    for path in rng.sample(list(new_lines), len(new_lines)):
        stock = read_source(OLD_RELEASE, path) or ""
        text = apply_random_edits(stock, new_lines[path], rng)
        if text != stock and is_valid_source(path, stock, text):
            diff = build_diff(OLD_RELEASE, {path: text})
            (directory / f"fix-{written_count:03}.patch").write_text(diff)
            if (written_count := written_count + 1) == diff_count:
                return
    raise ValueError(f"{OLD_RELEASE} changed too few files for {diff_count} diffs")


def measure_cpu_seconds(*arguments: str) -> float:
    """Run kpatch, and return its user and system time. Conflicts and drift are expected."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    command = [sys.executable, "-m", "kpatch", *arguments]
    process = subprocess.run(command, capture_output=True, text=True)
    if process.returncode not in (0, 1) or "Traceback" in process.stderr:
        raise RuntimeError(process.stderr)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


if __name__ == "__main__":
    print(f"CPU seconds from {OLD_RELEASE} to {NEW_RELEASE}\ndiffs  built-in  matrix  rebase")
    for diff_count in list(map(int, sys.argv[1:])) or [10, 100]:
        for option, label in (("--no-builtin", "no"), ("--builtin", "yes")):
            with tempfile.TemporaryDirectory() as directory:
                write_stack(Path(directory), diff_count)
                arguments = [OLD_RELEASE, NEW_RELEASE, "--patches", directory, option]
                seconds = [measure_cpu_seconds(name, *arguments) for name in ("matrix", "rebase")]
            print(f"{diff_count:5}  {label:8}  {seconds[0]:6.1f}  {seconds[1]:6.1f}", flush=True)
