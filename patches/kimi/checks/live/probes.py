"""Short requests in each API, with assertions that must hold for any model output."""

import json
import re
from collections.abc import Callable
from functools import partial
from unittest import SkipTest

from kpatch.checks.http.endpoint import Endpoint, RequestFailedError, RequestTimeoutError
from kpatch.checks.http.models import ServedModel
from kpatch.checks.result import CheckResult

from ..harness.asgi_client import PATHS
from ..harness.builders import APIS, Json
from .answers import check_answers
from .client import ProbeClient
from .events import find_stream_errors

_SUM_PROMPT = "What is 17 plus 25? Answer in one short sentence."
_WEATHER_PROMPT = "What is the weather in Oslo, in celsius?"
_TOOL_NAME = "get_weather"
_ALLOWED_VALUES = {"city": ["Oslo", "Lima"], "unit": ["celsius", "fahrenheit"]}
_SCHEMA = {
    "type": "object",
    "properties": {
        key: {"type": "string", "enum": values} for key, values in _ALLOWED_VALUES.items()
    },
    "required": list(_ALLOWED_VALUES),
    "additionalProperties": False,
}
_FORCED_CALL: Json = {
    "tools": [{"type": "function", "function": {"name": _TOOL_NAME, "parameters": _SCHEMA}}],
    "tool_choice": {"type": "function", "function": {"name": _TOOL_NAME}},
}
# The think tags are excluded, because they are ordinary text once the content has started.
_MARKER = re.compile(r"<\|(?:(?:tool_call|im_)\w*|open|close|sep|end_of_msg)\|>")
# A K2 tool call ends with `"}` and three tokens, so removing this many truncates its arguments.
_K2_TRUNCATED_TOKENS = 6
# A K3 tool call ends with four tags of three tokens each, and one more token.
_K3_TRUNCATED_TOKENS = 13
_CHECK_ERRORS = (
    *(RequestFailedError, AssertionError),
    *(ValueError, LookupError, TypeError, AttributeError, RecursionError),  # malformed responses
)


def check_forced_call(client: ProbeClient) -> None:
    for enable_thinking in (False, True):
        turn = client.send_message(
            _WEATHER_PROMPT, enable_thinking=enable_thinking, stream=enable_thinking, **_FORCED_CALL
        )
        response = turn.normalized
        if turn.is_truncated_by_reasoning:
            raise SkipTest("the reasoning used up the token limit before the call was complete")
        if turn.is_truncated or not response["tool_calls"]:
            raise AssertionError(
                f"expected a complete tool call, got the finish reason {response['finish_reason']}"
            )
        for call in response["tool_calls"]:
            if call["name"] != _TOOL_NAME or not _is_valid_arguments(call["arguments"]):
                raise AssertionError(
                    f"the tool call {call['name']}({call['arguments']}) "
                    f"does not match the schema of {_TOOL_NAME}"
                )


def check_streams(client: ProbeClient) -> None:
    client.send_message(_SUM_PROMPT, enable_thinking=True, stream=True)
    client.send_message(_SUM_PROMPT, enable_thinking=True, stream=True, max_tokens=2)
    for turn in client.turns:
        for message in (
            find_stream_errors(client.api, turn.events) if turn.request["stream"] else ()
        ):
            raise AssertionError(message)


def check_truncated_call(client: ProbeClient) -> None:
    """Truncate a tool call with `max_tokens`, then send the response back as history."""
    limit = client.send_message(
        _WEATHER_PROMPT, enable_thinking=False, **_FORCED_CALL
    ).output_token_count
    limit -= _K3_TRUNCATED_TOKENS if client.is_k3() else _K2_TRUNCATED_TOKENS
    while True:
        limit = max(limit, 1)
        turn = client.send_message(
            _WEATHER_PROMPT, enable_thinking=False, max_tokens=limit, **_FORCED_CALL
        )
        if turn.is_truncated:
            break
        if limit == 1 or not all(
            _is_valid_arguments(call["arguments"]) for call in turn.normalized["tool_calls"]
        ):
            raise AssertionError(
                f"with max_tokens={limit}, expected the finish reason length, "
                f"got {turn.normalized['finish_reason']}"
            )
        limit = min(limit, 32) // 2  # The output was shorter this time.
    try:
        client.send_follow_up(turn, "That was cut off.")
    except AssertionError as error:
        raise AssertionError(f"the truncated response was rejected as history: {error}") from None


def check_thinking_disabled(client: ProbeClient) -> None:
    if client.send_message(_SUM_PROMPT, enable_thinking=False, max_tokens=32).normalized[
        "reasoning"
    ]:
        if client.is_thinking_option_ignored():
            raise SkipTest("this model's chat template cannot disable thinking")
        raise AssertionError("reasoning is not empty although thinking was disabled")


def check_markers(client: ProbeClient) -> None:
    """Check that no turn in this or an earlier probe has a marker in content or tool calls."""
    client.send_message(_WEATHER_PROMPT, enable_thinking=True, tools=_FORCED_CALL["tools"])
    for turn in client.turns:
        # Reasoning may quote the markers, and length-flush copies the reasoning into the content.
        is_flushed = turn.normalized["content"] == turn.normalized["reasoning"]
        visible_fields = [
            None if is_flushed else turn.normalized["content"],
            turn.normalized["tool_calls"],
        ]
        if match := _MARKER.search(json.dumps(visible_fields)):
            raise AssertionError(f"the marker {match[0]} is in the content or in a tool call")


_PROBES = {
    "forced-call": (
        check_forced_call,
        "a forced tool call matches its schema, streaming and non-streaming",
    ),
    "streams": (check_streams, "streams are well formed, also when max_tokens truncates them"),
    "cut-reply": (
        check_truncated_call,
        "a truncated tool call is reported as truncated, and is accepted as history",
    ),
    "thinking-off": (check_thinking_disabled, "the API's standard parameter disables thinking"),
    "markers": (check_markers, "content and tool calls contain no tool call marker or turn marker"),
}


def run_probes(
    endpoint: Endpoint, model: ServedModel, progress: Callable[[str], None]
) -> list[CheckResult]:
    """Run every probe in every API, and then `answers`. Return one result for each.

    After a timeout, the remaining checks are reported as not run.
    """
    clients = [ProbeClient(endpoint, model, api) for api in APIS]
    checks = {name: partial(_run_probe, name, clients) for name in _PROBES}
    checks["answers"] = partial(_run_answers, ProbeClient(endpoint, model, "chat"), progress)
    results: list[CheckResult] = []
    is_responsive = True
    for name, run_check in checks.items():
        if not is_responsive:
            results.append(CheckResult(name, "not run", "an earlier request timed out"))
            continue
        progress(f"Checking {model.name}: {name}")
        try:
            results.append(run_check())
        except RequestTimeoutError as error:
            results.append(CheckResult(name, "failed", str(error)))
            is_responsive = False
    return results


def _run_probe(name: str, clients: list[ProbeClient]) -> CheckResult:
    """Run the probe `name` with each of `clients`. An error has priority over a skipped API."""
    probe, description = _PROBES[name]
    errors, skip_reason = [], ""
    for client in clients:
        try:
            probe(client)
        except SkipTest as reason:
            skip_reason = str(reason)
        except _CHECK_ERRORS as error:
            errors.append(_format_error(error, client))
    if errors:
        return CheckResult(name, "failed", "\n".join(errors))
    if skip_reason:
        return CheckResult(name, "not run", skip_reason, needed=False)
    return CheckResult(name, "passed", f"in {len(APIS)} APIs, {description}")


def _run_answers(client: ProbeClient, progress: Callable[[str], None]) -> CheckResult:
    try:
        return check_answers(client, progress)
    except _CHECK_ERRORS as error:
        return CheckResult("answers", "failed", _format_error(error, client))


def _format_error(error: Exception, client: ProbeClient) -> str:
    """Return the message for `error`. Raise a timeout again, because it ends all checks."""
    if isinstance(error, RequestTimeoutError):
        raise error
    if isinstance(error, RequestFailedError):
        return str(error)
    if isinstance(error, AssertionError):
        return f"{PATHS[client.api]}: {str(error)[:500]}"
    return f"{PATHS[client.api]}: a response is malformed ({error!r:.200})"


def _is_valid_arguments(arguments: object) -> bool:
    """Return whether `arguments`, a JSON string or a parsed value, is valid for `_SCHEMA`."""
    try:
        value = json.loads(arguments) if isinstance(arguments, str) else arguments
    except ValueError:
        return False
    return (
        isinstance(value, dict)
        and value.keys() == _ALLOWED_VALUES.keys()
        and all(value[key] in allowed for key, allowed in _ALLOWED_VALUES.items())
    )
