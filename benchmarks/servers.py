"""Shared code for benchmarks that compare stock and patched servers.

The measurements are interleaved, so that a change in the machine's load affects all servers.
"""

import contextlib
import statistics
import sys
import tempfile
from pathlib import Path

from tests.harness.serving import Server
from tests.support import ENVIRONMENTS, copy_release, run_kpatch

BASELINE = f"stock {ENVIRONMENTS[-1]}"


@contextlib.contextmanager
def start_servers():
    """Start a stock and a patched server per release. Yield them by label, and a directory."""
    with tempfile.TemporaryDirectory() as directory, contextlib.ExitStack() as stack:
        servers = {}
        for version in ENVIRONMENTS:
            for state in ("stock", "patched"):
                root = copy_release(version, Path(directory, state + version))
                if state == "patched":
                    completed_process = run_kpatch("apply", "--path", root, "--skip=cache-kernels")
                    if completed_process.returncode:
                        sys.exit(completed_process.stderr)
                servers[f"{state} {version}"] = stack.enter_context(Server(version, root))
        yield servers, Path(directory)


def select_patched(servers):
    return {label: server for label, server in servers.items() if label.startswith("patched")}


def measure_interleaved(servers, cases, rounds, measure):
    """Call `measure(server, case)` in each round. Return its results by (label, case)."""
    samples = {(label, case): [] for case in cases for label in servers}
    for _ in range(rounds):
        for (label, case), results in samples.items():
            results.append(measure(servers[label], case))
    return samples


def compute_medians(rounds):
    """Return the median of each measured value over `rounds`."""
    return [statistics.median(column) for column in zip(*rounds, strict=True)]


def compute_ratios(rounds, baseline):
    """Divide each value by the `baseline` value of the same round, and return the medians."""
    pairs = zip(rounds, baseline, strict=True)
    return compute_medians(
        [
            [value / baseline_value for value, baseline_value in zip(*pair, strict=True)]
            for pair in pairs
        ]
    )


def find_missed_goals(goals, results):
    """Return a message for each value of a patched server that exceeds its goal.

    `goals` maps names to upper limits. `results` maps (label, case) to one value per goal.
    """
    return [
        f"{label}, {case}: {name} is {value:.3f}; the goal is at most {limit:.3f}"
        for (label, case), values in results.items()
        for (name, limit), value in zip(goals.items(), values, strict=True)
        if label.startswith("patched") and value > limit
    ]


def print_table(headings, rows):
    """Print a Markdown table. `rows` maps (label, case) to the cells of a row."""
    print(f"\n| Server | {' | '.join(headings)} |\n|---|---|{'--:|' * (len(headings) - 1)}")
    for (label, case), cells in rows.items():
        print(f"| {label} | {case} | {' | '.join(cells)} |", flush=True)
