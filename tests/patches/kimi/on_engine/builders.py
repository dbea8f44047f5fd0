"""Request builders and helpers for the tests on the real engine."""

import json
from concurrent.futures import ThreadPoolExecutor

from tests.kpatch.helpers import run_cli
from tests.support import copy_release, get_vllm_python

CITY = {
    "type": "object",
    "properties": {"city": {"type": "string"}},
    "required": ["city"],
    "additionalProperties": False,
}
PARIS = '{"city": "Paris"}'
NAMED = {"type": "function", "function": {"name": "weather"}}


def build_tool(name, parameters, **extra_fields):
    return {
        "type": "function",
        "function": {"name": name, "parameters": parameters, **extra_fields},
    }


def build_json_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


def format_call(name="weather", arguments=PARIS, index=0):
    return f"[C]functions.{name}:{index}[A]{arguments}[/C]"


def format_section(*calls):
    return f"[S]{''.join(calls) or format_call()}[/S]"


TOOLS = [build_tool("weather", CITY), build_tool("clock", {"type": "object"})]
FORMAT = build_json_format(CITY)


def get_calls(response):
    """Return the name and the parsed arguments of each tool call in `response`."""
    calls = [(tool_call["name"], tool_call["arguments"]) for tool_call in response["tool_calls"]]
    return [
        (name, json.loads(arguments) if isinstance(arguments, str) else arguments)
        for name, arguments in calls
    ]


def map_concurrently(function, jobs, thread_count=24):
    with ThreadPoolExecutor(thread_count) as pool:
        return list(pool.map(function, jobs))


def send_all_variants(engine, output, apis=("chat",), **request):
    """Send the request in each variant, and return the reasoning, the content and the calls.

    The variants are each of `apis`, streaming and non-streaming, with correct and wrong draft
    tokens. All of them must give the same result.
    """

    def send_variant(variant):
        api, seed = variant
        script_options = {"draft_error_rate": 0.3 * (seed > 1), "seed": seed}
        response = engine.send_request(
            output, api=api, stream=bool(seed % 2), script_options=script_options, **request
        )
        return response["reasoning"], response["content"], get_calls(response)

    results = map_concurrently(send_variant, [(api, seed) for api in apis for seed in range(4)])
    assert results == [results[0]] * len(results)
    return results[0]


def patch_release(version, directory, *patches):
    """Copy the release `version` to `directory`, apply `patches`, and return the tree's root."""
    root = copy_release(version, directory)
    options = ["--path", root, *(f"--only={patch}" for patch in patches)]
    if "cache-kernels" in patches:
        options += ["--arch=host", "--python", get_vllm_python(version)]
    run_cli("apply", *options)
    return root
