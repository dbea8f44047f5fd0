"""Measure the cost of constrained decoding in a real engine, as ratios within one run.

    python -m benchmarks.strict_tools.run [RELEASE...] [--tokenizer DIRECTORY]

The engine's CPU time includes its scripted worker, which is the same for stock and patched.
The prompts omit the tools, so that the figures measure only the grammars. The exit status is 1
if a goal is missed.
"""

import argparse
import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks.strict_tools import tools
from tests.harness.real_engine import RealEngine
from tests.patches.kimi.on_engine.builders import (
    FORMAT,
    PARIS,
    TOOLS,
    format_section,
    map_concurrently,
    patch_release,
)
from tests.support import copy_release

REQUESTS = 8


def measure_cpu_per_token(engine, reasoning, content, **request):
    def check_response(_):
        actual = engine.send_request(f"{reasoning}</think>{content}", max_tokens=30000, **request)
        assert actual["reasoning"].strip() == reasoning.strip()

    cpu_before, tokens = engine.engine_cpu_seconds, engine.get_metric("generation_tokens_total")
    map_concurrently(check_response, range(REQUESTS))
    return (engine.engine_cpu_seconds - cpu_before) / (
        engine.get_metric("generation_tokens_total") - tokens
    )


def report_reasoning(stock, patched, reasoning, rounds):
    scenarios = {
        "stock, a JSON schema": lambda: measure_cpu_per_token(
            stock, reasoning, PARIS, response_format=FORMAT
        ),
        "patched, a JSON schema": lambda: measure_cpu_per_token(
            patched, reasoning, PARIS, response_format=FORMAT
        ),
        "patched, tools": lambda: measure_cpu_per_token(
            patched, reasoning, format_section(), tools=TOOLS
        ),
        "stock, no constraint": lambda: measure_cpu_per_token(stock, reasoning, PARIS),
    }
    for engine in (stock, patched):  # the first grammar initializes the backend
        engine.send_request(f"</think>{PARIS}", response_format=FORMAT)
        engine.send_request(f"</think>{format_section()}", tools=TOOLS)
    costs = [[scenario() for scenario in scenarios.values()] for _ in range(rounds)]
    print("\n| During reasoning | Engine µs per token | ÷ stock with a schema (range) |")
    print("|---|--:|--:|")
    for index, name in enumerate(scenarios):
        ratios = [result[index] / result[0] for result in costs]
        microseconds = statistics.median(result[index] for result in costs) * 1e6
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        print(f"| {name} | {microseconds:.0f} | {statistics.median(ratios):.2f} ({spread}) |")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("releases", nargs="*", default=["0.36.0"])
    parser.add_argument("--tokenizer", type=Path, help="a directory with Moonshot's tokenizer")
    parser.add_argument("--drafts", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--thought", type=int, default=5000, help="tokens of reasoning")
    parser.add_argument("--sets", type=int, default=1000, help="distinct sets of tools to send")
    parser.add_argument("--tools", type=Path, help="a JSON list to replace the synthetic tools")
    options = parser.parse_args()
    settings = {"drafts": options.drafts, "tokenizer": options.tokenizer}
    flags = [
        "--max-model-len=200000",
        f"--chat-template={Path(__file__).with_name('prompt.jinja')}",
    ]
    missed_goals = []
    environment = {"KPATCH_STRICT_TOOLS": "1"}
    for release in options.releases:
        with tempfile.TemporaryDirectory(prefix="kpatch-benchmark-") as directory:
            stock_root = copy_release(release, Path(directory, "stock"))
            root = patch_release(release, Path(directory, "patched"), "kimi-strict-tools")
            with (
                RealEngine(release, stock_root, *flags, **settings) as stock,
                RealEngine(release, root, *flags, env=environment, **settings) as patched,
            ):
                print(f"\nvLLM {release}, {options.drafts} drafts, {REQUESTS} requests at once")
                report_reasoning(stock, patched, " word" * options.thought, options.rounds)
                missed_goals += tools.report_tool_costs(stock, patched, options)
    sys.exit("\n".join(missed_goals) or None)


if __name__ == "__main__":
    main()
