"""Test that /metrics and `usage` match the stock release after the same requests."""

import re
from pathlib import Path

import pytest

from kpatch.patches.kimi.checks.harness.api_conversion import REQUEST_CONVERTERS
from tests.harness.serving import APIS, Server, build_request_body
from tests.patches.kimi.conftest import SERVED_RELEASES, create_patched_install
from tests.support import ENVIRONMENTS, copy_release

DRIVER = Path(__file__).with_name("in_server.py")
CALL = '[S][C]functions.get_weather:0[A]{"city": "Oslo"}[/C][/S]'
TRAFFIC = [
    ("One two.</think>It is four.", "stop", {"tools": None}),
    ("One two.</think>It is four.", "stop", {}),
    (f"One two.</think>Now.{CALL}", "stop", {}),
    (f"One two.{CALL}", "stop", {}),
    ("One two.</think>It is", "length", {}),
    (f"One two.</think>{'It is four. ' * 40}", "stop", {}),  # more steps than one metrics batch
    ("One two.</think>It is four. Stop here.", "stop", {"stop": [" Stop"]}),
]
STOP_STRING_INDEX = len(TRAFFIC) - 1
INVOCATION_METRIC = "vllm:tool_call_parser_invocations_total"
_IGNORED_METRICS = re.compile(r"^\S*(_created|_seconds_sum|_seconds_bucket)\b|cache_config_info")


def build_settings(server):
    flags = ["--enable-prompt-tokens-details", "--enable-force-include-usage"]
    flags += ["--enable-per-request-metrics"] * (server.version >= (0, 35))
    return {"flags": flags, "log_stats": True, "slow": False}


def measure_traffic(server):
    """Send TRAFFIC. Return each vLLM metric's increase, and each response's usage and timings."""
    settings = build_settings(server)
    before, usages = server.run_in_server(DRIVER, "get_metrics", settings), {}
    for index, (output, finish, request) in enumerate(TRAFFIC):
        for api in APIS:
            for stream in (False, True):
                request_body = {
                    **REQUEST_CONVERTERS[api](build_request_body(request)),
                    "stream": stream,
                }
                options = {"body": request_body, "output": output, "finish": finish, "step": 1}
                response = server.run_in_server(
                    DRIVER, "post_request", settings, api=api, **options
                )
                usages[index, api, stream] = get_usage_and_timings(response)
    after = server.run_in_server(DRIVER, "get_metrics", settings)
    metric_names = (
        name for name in after if name.startswith("vllm:") and not _IGNORED_METRICS.search(name)
    )
    return {name: after[name] - before.get(name, 0) for name in metric_names}, usages


def count_invocations_until_disconnect(server, api):
    """Return the number of parser invocations for a stream whose client disconnects early."""

    def count_invocations():
        metrics = server.run_in_server(DRIVER, "get_metrics", build_settings(server))
        return sum(value for name, value in metrics.items() if name.startswith(INVOCATION_METRIC))

    before, output = count_invocations(), f"</think>{'It is four. ' * 100}"
    options = {
        "api": api,
        "body": REQUEST_CONVERTERS[api](build_request_body({})),
        "output": output,
        "message_count": 15,
    }
    server.run_in_server(DRIVER, "post_and_disconnect", build_settings(server), **options)
    return count_invocations() - before


def get_usage_and_timings(response):
    """Return the usage and the timing names of `response`. For a stream, use the last usage.

    The values of the timings are omitted, because they differ between runs.
    """
    payloads = (
        [payload.get("response", payload) for payload in response]
        if isinstance(response, list)
        else [response]
    )
    last_payload = [payload for payload in payloads if payload.get("usage")][-1]
    timings = last_payload.get("metrics") or {}
    return last_payload["usage"], sorted(
        name for name, value in timings.items() if value is not None
    )


def merge_streamed_outcomes(metrics):
    """Sum the streaming parser invocations in `metrics` over their `outcome` label.

    Each parser decides which steps emit a tool call delta, but the total must be the same.
    """
    merged = {}
    for name, value in metrics.items():
        if name.startswith(INVOCATION_METRIC) and "mode=streaming" in name:
            name = re.sub(r" outcome=\w+", "", name)
        merged[name] = merged.get(name, 0) + value
    return merged


@pytest.mark.parametrize(
    "version", [release for release in SERVED_RELEASES if release in ENVIRONMENTS]
)
def test_metrics_and_usage_match_stock(version, tmp_path):
    with Server(version, copy_release(version, tmp_path / "stock")) as stock:
        stock_metrics, stock_usages = measure_traffic(stock)
    # Use a new process, because starting a server unregisters the previous server's metrics.
    with Server(version, create_patched_install(version, tmp_path / "patched")) as server:
        metrics, usages = measure_traffic(server)
        if server.version >= (0, 35):
            invocation_counts = {
                api: count_invocations_until_disconnect(server, api) for api in APIS
            }
            assert all(10 < count < 40 for count in invocation_counts.values()), invocation_counts
    assert merge_streamed_outcomes(metrics) == merge_streamed_outcomes(stock_metrics)
    assert {name for name in metrics if metrics[name]} == {
        name for name in stock_metrics if stock_metrics[name]
    }
    assert any(name.startswith("vllm:generation_tokens") and metrics[name] for name in metrics)
    if server.version >= (0, 35):
        assert any(name.startswith(INVOCATION_METRIC) and metrics[name] for name in metrics)
        assert "time_to_first_content_token_ms" in usages[0, "chat", True][1]
        # When a stop string delays the text, stock's stream reports too few reasoning tokens.
        for api, details in (("chat", "completion"), ("responses", "output")):
            non_streaming, streaming = (
                stock_usages[STOP_STRING_INDEX, api, stream][0] for stream in (False, True)
            )
            streaming[f"{details}_tokens_details"] = non_streaming[f"{details}_tokens_details"]
    else:
        # Stock counts reasoning after a `<think>` in the output, but Kimi's is in the prompt.
        for key in (key for key in usages if "responses" in key):
            patched_details, stock_details = (
                source[key][0]["output_tokens_details"] for source in (usages, stock_usages)
            )
            assert (
                patched_details.pop("reasoning_tokens") > 0 == stock_details.pop("reasoning_tokens")
            )
    assert usages == stock_usages
