"""Measure the HTTP process of `vllm serve`: stock Python, the Rust front end and patched Python.

    python -m benchmarks.frontend.run [--families k2 k3] [--rounds N] [--select REGEX]

The servers take turns in each round. A time is the median over the rounds, and a ratio is the
median of the ratios within each round. The exit status is 1 if a goal is missed.
"""

import argparse
import asyncio
import re
import statistics
import sys
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import httpx

from kpatch.patches.kimi.checks.harness.builders import APIS

from .measure import measure_pause, measure_token, measure_turns
from .servers import FRONTENDS, TOKENIZER_DIRECTORIES, add_server_options, start_frontends

NEW_GOAL, NEXT_GOAL, TOKEN_GOAL = 2, 0.5, 1.5
"""The maximum ratios to the Rust front end."""
MAX_PAUSE_MILLISECONDS = 50
# The number of turns, and the number of characters in each tool result.
SMALL, LARGE, SHORT_TURNS, LONG_TURNS = (100, 3650), (1000, 3750), (1000, 200), (10, 39_000)


class Row(NamedTuple):
    """One value that a measurement returns."""

    label: str
    unit: str
    max_ratio: float | None = None
    max_value: float | None = None


class Case(NamedTuple):
    name: str
    measure: Callable
    rows: tuple[Row, ...]


def build_turn_case(api, size):
    turn_count, result_size = size
    return Case(
        f"{api}, {turn_count:,} turns of {result_size:,} characters",
        partial(measure_turns, api=api, turn_count=turn_count, result_size=result_size),
        (Row("new conversation", "ms", NEW_GOAL), Row("next turn", "ms", NEXT_GOAL)),
    )


def build_token_case(api, part, variant="", **chat_fields):
    measure = partial(measure_token, api=api, part=part, **chat_fields)
    return Case(f"{api}, {part}{variant}", measure, (Row("streamed token", "µs", TOKEN_GOAL),))


_RUNNING_USAGE = {"include_usage": True, "continuous_usage_stats": True}
CASES = (
    *(build_turn_case(api, SMALL) for api in APIS),
    *(build_turn_case("chat", size) for size in (LARGE, SHORT_TURNS, LONG_TURNS)),
    *(build_token_case(api, part) for api in APIS for part in ("reasoning", "arguments")),
    build_token_case("chat", "content"),
    build_token_case("chat", "reasoning", " with running usage", stream_options=_RUNNING_USAGE),
    build_token_case("chat", "content", " with logprobs", logprobs=True),
    Case(
        f"chat, {LARGE[0]:,} turns of {LARGE[1]:,} characters",
        partial(measure_pause, turn_count=LARGE[0], result_size=LARGE[1]),
        tuple(
            Row(f"pause in a {turn}", "ms", max_value=MAX_PAUSE_MILLISECONDS)
            for turn in ("new conversation", "next turn")
        ),
    ),
)


async def measure_rounds(frontends, case, round_count):
    """Return the results of each round by front end, after one round that is discarded."""
    results = {frontend.name: [] for frontend in frontends}
    headers = {"content-type": "application/json"}
    limits = httpx.Limits(keepalive_expiry=1)  # A server closes an idle connection after 5 seconds.
    async with httpx.AsyncClient(
        timeout=600, trust_env=False, headers=headers, limits=limits
    ) as client:
        for _ in range(round_count + 1):
            for frontend in frontends:
                results[frontend.name].append(await case.measure(client, frontend))
    return {name: rounds[1:] for name, rounds in results.items()}


def compute_ratio(samples, baseline):
    """Return the median ratio of patched to `baseline`, or None if either was not measured."""
    if not {"patched", baseline} <= samples.keys():
        return None
    pairs = zip(samples["patched"], samples[baseline], strict=True)
    return statistics.median(value / baseline_value for value, baseline_value in pairs)


def print_rows(family, case, results):
    """Print the table rows of `case`, and yield a message for each goal that is missed."""
    for index, row in enumerate(case.rows):
        samples = {name: [values[index] for values in rounds] for name, rounds in results.items()}
        medians = {name: statistics.median(values) for name, values in samples.items()}
        rust_ratio, stock_ratio = (compute_ratio(samples, name) for name in ("rust", "stock"))
        label = f"{family.upper()} | {row.label} | {case.name}"
        if case.measure.func is measure_turns:
            label += f", {round(next(iter(results.values()))[0][-1], -3):,} tokens"
        cells = [
            f"{medians[name]:,.1f} {row.unit}" if name in medians else "" for name in FRONTENDS
        ]
        cells += [f"{ratio:.2f}" if ratio else "" for ratio in (rust_ratio, stock_ratio)]
        print(f"| {label} | {' | '.join(cells)} |", flush=True)
        for value, limit in ((rust_ratio, row.max_ratio), (medians.get("patched"), row.max_value)):
            if value and limit and value > limit:
                yield f"{label.replace(' |', ',')}: {value:.2f}; the goal is at most {limit}"


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    families = list(TOKENIZER_DIRECTORIES)
    parser.add_argument("--families", nargs="+", choices=families, default=families)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--select", default="", help="measure only the rows that match this regex")
    add_server_options(parser)
    return parser.parse_args()


def main():
    options, missed_goals = parse_options(), []
    cases = [
        case
        for case in CASES
        if any(re.search(options.select, f"{row.label} {case.name}") for row in case.rows)
    ]
    print("| Model | Cost of | Request | Stock | Rust | Patched | ÷ Rust | ÷ stock |")
    print("|---|---|---|--:|--:|--:|--:|--:|")
    for family in options.families:
        with start_frontends(options.frontends, family, options.reference) as frontends:
            for case in cases:
                results = asyncio.run(measure_rounds(frontends, case, options.rounds))
                missed_goals += print_rows(family, case, results)
    for message in missed_goals:
        print(f"Missed: {message}", file=sys.stderr)
    return 1 if missed_goals else 0


if __name__ == "__main__":
    sys.exit(main())
