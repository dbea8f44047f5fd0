"""Measure the engine cost of strict tools: new tool sets, long arrays and large unions."""

import itertools
import json
import resource
import statistics
import threading
import time
from pathlib import Path

from tests.patches.kimi.on_engine.builders import (
    TOOLS,
    build_tool,
    format_call,
    format_section,
    get_calls,
    map_concurrently,
)

TEXT = {"type": "string"}
_WORDS = ["owner", "repo", "path", "query", "limit", "mode", "recursive", "body", "page", "labels"]
_labels = (f"s{number}" for number in itertools.count())


def generate_tools(count):
    """Yield `count` synthetic tools with one to eight properties, like those of an MCP server."""
    schemas = itertools.cycle(
        [
            *[TEXT] * 6,
            {"type": "integer", "minimum": 1, "maximum": 100},
            {"type": "number", "minimum": 1},
            {"type": "string", "enum": ["open", "closed", "all"]},
            {"type": "boolean"},
            {"type": "array", "items": TEXT},
            {"type": "string", "maxLength": 2000},
            {"type": "string", "pattern": "^[a-z0-9_-]+$"},
        ]
    )
    for index in range(count):
        names = _WORDS[index % 3 :][: 1 + index % 8]
        properties = {name: {**next(schemas), "description": f"The {name}."} for name in names}
        yield build_tool(
            f"f{index}", {"type": "object", "properties": properties, "required": names[:2]}
        )


def build_uncached_tools(tools):
    """Return strict copies of `tools` and of `weather`, each with a unique property.

    The unique property makes every cache miss.
    """
    label, strict_tools = next(_labels), []
    for index, function in enumerate(chat_tool["function"] for chat_tool in [TOOLS[0], *tools]):
        schema = function["parameters"]
        properties = {**schema.get("properties", {}), f"{label}_{index}": TEXT}
        strict_tools.append(
            build_tool(function["name"], {**schema, "properties": properties}, strict=True)
        )
    return strict_tools


def get_engine_megabytes(engine):
    pages = int(Path(f"/proc/{engine.pids[1]}/statm").read_text().split()[1])
    return pages * resource.getpagesize() / 1e6


def measure_request(engine, tools):
    """Return the engine's CPU milliseconds and added megabytes for one request."""
    cpu_before, memory = engine.engine_cpu_seconds, get_engine_megabytes(engine)
    assert get_calls(engine.send_request(f"</think>{format_section()}", tools=tools))
    return (engine.engine_cpu_seconds - cpu_before) * 1e3, get_engine_megabytes(engine) - memory


def measure_token_cost(engine, schema, value):
    """Return the engine's CPU microseconds per token, with the tool already cached."""
    tools = [build_tool("f", {"type": "object", "properties": {"a": schema}}, strict=True)]
    output = f"</think>{format_section(format_call('f', json.dumps({'a': value})))}"

    def check_response(_):
        assert get_calls(engine.send_request(output, tools=tools, max_tokens=9000)) == [
            ("f", {"a": value})
        ]

    check_response(0)
    cpu_before, tokens = engine.engine_cpu_seconds, engine.get_metric("generation_tokens_total")
    map_concurrently(check_response, range(4))
    tokens = engine.get_metric("generation_tokens_total") - tokens
    return (engine.engine_cpu_seconds - cpu_before) / tokens * 1e6


def measure_round(engine, tools):
    tool_set, strings = build_uncached_tools(tools), {"type": "array", "items": TEXT}
    first, added_memory = measure_request(engine, tool_set)
    branches = [
        {
            "type": "object",
            "properties": {"op": {"const": f"op{n}"}, f"path{n}": TEXT, "text": TEXT},
            "required": ["op", f"path{n}"],
        }
        for n in range(100)
    ]
    union = {"anyOf": branches}
    steps = [
        {"op": f"op{n}", f"path{n}": "a/b.py", "text": "Some words."} for n in range(0, 100, 5)
    ]
    items = [f"item {n}" for n in range(500)]
    return {
        "first request, ms": first,
        "its memory, MB": added_memory,
        "repeated, ms": measure_request(engine, tool_set)[0],
        "array, µs per token": measure_token_cost(engine, strings, items),
        "with maxItems, µs per token": measure_token_cost(
            engine, {**strings, "maxItems": 1000}, items
        ),
        "anyOf, µs per token": measure_token_cost(engine, union, steps[-1]),
        "20 of them, µs per token": measure_token_cost(
            engine, {"type": "array", "items": union}, steps
        ),
    }


def measure_max_latency(engine, work):
    """Return the highest latency in ms of a short request with cached tools while `work` runs."""
    latencies, thread = [0], threading.Thread(target=work)
    thread.start()
    while thread.is_alive():
        start_time = time.monotonic()
        engine.send_request("</think>Hi", tools=TOOLS)
        latencies.append(time.monotonic() - start_time)
    return max(latencies) * 1e3


def report_tool_costs(stock, patched, options):
    """Print the measurements, and return a message for each missed goal."""
    tools = json.loads(options.tools.read_text()) if options.tools else list(generate_tools(120))
    for engine in (stock, patched):
        measure_request(engine, build_uncached_tools(tools))
    rounds = [
        (measure_round(stock, tools), measure_round(patched, tools)) for _ in range(options.rounds)
    ]
    print(f"\n| With {len(tools)} tools | Stock | Patched |\n|---|--:|--:|")
    for name in rounds[0][0]:
        cells = (
            f"{statistics.median(result[name] for result in side):.1f}"
            for side in zip(*rounds, strict=True)
        )
        print(f"| {name} | {' | '.join(cells)} |")

    def get_median_ratio(name, other=None):
        return statistics.median(
            patched_costs[name] / (patched_costs[other] if other else stock_costs[name])
            for stock_costs, patched_costs in rounds
        )

    def measure_tool_count(count):
        return measure_request(patched, build_uncached_tools(generate_tools(count)))[0]

    growth = statistics.median(
        measure_tool_count(1200) / measure_tool_count(120) for _ in range(options.rounds)
    )
    figures = {
        "first request ÷ stock": (get_median_ratio("first request, ms"), 0.5),
        "its memory, MB": (max(costs["its memory, MB"] for _, costs in rounds), 40),
        "maxItems ÷ none": (
            get_median_ratio("with maxItems, µs per token", "array, µs per token"),
            1.5,
        ),
        "anyOf ÷ stock": (get_median_ratio("anyOf, µs per token"), 1),
        "1,200 tools ÷ 120": (growth, 10),
    }
    print("\n| Patched | Figure | Goal |\n|---|--:|--:|")
    for name, (figure, goal) in figures.items():
        print(f"| {name} | {figure:.2f} | {goal} |")

    large_set = build_uncached_tools(generate_tools(1200))
    with_grammar = measure_max_latency(patched, lambda: measure_request(patched, large_set))
    without_grammar = measure_max_latency(
        patched, lambda: patched.send_request("</think>Hi", tools=large_set, tool_choice="none")
    )
    print(
        f"\nLatency during 1,200 new tools: {with_grammar:.0f} ms, "
        f"or {without_grammar:.0f} ms with no grammar."
    )
    start, levels = get_engine_megabytes(patched), []
    for _ in range(5):
        for _ in range(options.sets // 5):
            measure_request(patched, build_uncached_tools(tools))
        levels.append(f"{get_engine_megabytes(patched) - start:.0f}")
    print(f"MB gained after each fifth of {options.sets} distinct sets: {', '.join(levels)}.")
    return [
        f"{name} is {actual:.2f}, expected at most {goal}"
        for name, (actual, goal) in figures.items()
        if actual > goal
    ]
