"""Measure the time per step of a long Kimi response, on stock and patched vLLM, without a GPU.

    python -m benchmarks.replies.run [--rounds N] [--slow-tokenizer]

Results are CPU times, as medians over the rounds. The exit status is 1 if a goal is missed.
"""

import argparse
import sys
from pathlib import Path

from benchmarks.servers import (
    BASELINE,
    compute_medians,
    compute_ratios,
    find_missed_goals,
    measure_interleaved,
    print_table,
    select_patched,
    start_servers,
)
from tests.harness.serving import APIS

SCRIPT = Path(__file__).with_name("measure.py")
KINDS = ("reasoning", "arguments")


def report_steps(servers, collect_samples, rounds):
    """Print the time per step at three response lengths, and return the missed goals."""
    samples = collect_samples(servers, "measure_step_time", rounds)
    relative_costs = {
        (label, kind): [
            *compute_medians([[costs[-1] / costs[0]] for costs in results]),
            compute_ratios(results, samples[BASELINE, kind])[-1],
        ]
        for (label, kind), results in samples.items()
    }
    goals = {"100,000 ÷ 1,000": 2, f"÷ {BASELINE}": 1}
    print_table(
        ["Content", "µs at 1,000", "10,000", "100,000", *goals],
        {
            key: [f"{cost:.0f}" for cost in compute_medians(results)]
            + [f"{ratio:.2f}" for ratio in relative_costs[key]]
            for key, results in samples.items()
        },
    )
    return find_missed_goals(goals, relative_costs)


def report_memory(servers, collect_samples):
    """Print the peak memory per token at three response lengths."""
    peaks = collect_samples(select_patched(servers), "measure_peak_memory", 1)
    print_table(
        ["Content", "Bytes per token at 25,000", "50,000", "100,000"],
        {key: [f"{size:.0f}" for size in sizes] for key, (sizes,) in peaks.items()},
    )


def report_calls(servers, collect_samples, rounds):
    """Print the time per tool call for responses with many tool calls."""
    samples = collect_samples(select_patched(servers), "measure_call_time", rounds, APIS)
    print_table(
        ["API", "µs per call at 250", "1,000", "4,000"],
        {
            key: [f"{cost:.0f}" for cost in compute_medians(results)]
            for key, results in samples.items()
        },
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument(
        "--slow-tokenizer", action="store_true", help="use a small Python tokenizer (not Kimi's)"
    )
    options = parser.parse_args()
    settings = {"slow": options.slow_tokenizer}

    def collect_samples(servers, function, rounds, kinds=KINDS):
        def measure_kind(server, kind):
            return server.run_in_server(SCRIPT, function, settings, kind=kind)

        return measure_interleaved(servers, kinds, rounds, measure_kind)

    with start_servers() as (servers, _):
        missed = report_steps(servers, collect_samples, options.rounds)
        if not options.slow_tokenizer:  # These do not depend on the tokenizer.
            report_memory(servers, collect_samples)
            report_calls(servers, collect_samples, options.rounds)
    sys.exit("\n".join(missed) or None)


if __name__ == "__main__":
    main()
