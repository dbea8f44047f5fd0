"""Send a team's own chat requests, and summarize the responses."""

import hashlib
import json
import statistics
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from kpatch.checks.http.chat_stream import StreamedResponse, stream_chat_request
from kpatch.checks.http.concurrency import MAX_CONCURRENT_REQUESTS, map_concurrently
from kpatch.checks.http.endpoint import Endpoint, RequestFailedError, RequestTimeoutError
from kpatch.checks.json_lines import JsonObject, read_json_lines
from kpatch.checks.result import CheckResult
from kpatch.errors import KpatchError, format_truncated_list

_FORMAT_HINT = 'Each line is a chat request, such as {"messages": [{"role": "user", ...}]}.'
_PROGRESS_STEPS = 20
_MAX_LISTED_PROBLEMS = 10

CallValidator = Callable[[Sequence[tuple[str, str]], Mapping[str, object], bool], Sequence[str]]
"""Takes a choice's calls, the schemas by tool name, and whether the choice is truncated. Returns
"valid" or the reason for each call that it could check."""


class WorkloadSummary(NamedTuple):
    """The value of `requests` in the JSON report, which `--baseline` reads."""

    digest: str
    """A hash of the requests, which does not depend on the file's encoding."""
    requests: int
    errors: int
    cut_replies: int
    replies_with_calls: int
    replies_with_invalid_calls: int
    calls: int
    valid_calls: int
    median_first_token_seconds: float | None
    median_tokens_per_second: float | None

    @property
    def replies(self) -> int:
        return self.requests - self.errors

    def format_rows(self) -> dict[str, str]:
        """Return the text of each figure by label."""
        seconds, rate = self.median_first_token_seconds, self.median_tokens_per_second
        return {
            "errors": _format_share(self.errors, self.requests),
            "cut replies": _format_share(self.cut_replies, self.replies),
            "replies with calls": _format_share(self.replies_with_calls, self.replies),
            "schema-valid calls": _format_share(self.valid_calls, self.calls),
            "median time to first token": "none" if seconds is None else f"{seconds:.3f} s",
            "median tokens a second": "none" if rate is None else f"{rate:.1f}",
        }


class _Outcome(NamedTuple):
    line_number: int
    response: StreamedResponse | RequestFailedError


def _format_share(count: int, total: int) -> str:
    return f"{count / total:.1%} ({count} of {total})" if total else "none"


def read_requests(path: Path) -> dict[int, JsonObject]:
    """Return the request bodies in `path` by line number."""
    if not (requests := read_json_lines(path, _validate_request, _FORMAT_HINT)):
        raise KpatchError(f"{path} contains no request.", hint=_FORMAT_HINT)
    return requests


def _validate_request(body: JsonObject) -> JsonObject:
    if not (isinstance(body.get("messages"), list) and body["messages"]):
        raise ValueError("`messages` must be a list of at least one message")
    _get_tool_schemas(body)
    return body


def _get_tool_schemas(body: JsonObject) -> dict[str, object]:
    """Return the schemas by tool name. A message can declare tools too."""
    holders = [body, *(message for message in body["messages"] if isinstance(message, dict))]
    try:
        functions = [tool["function"] for holder in holders for tool in holder.get("tools") or ()]
        return {function["name"]: function.get("parameters") for function in functions}
    except (TypeError, KeyError):
        raise ValueError("`tools` must be a list of tools, each with a `function.name`") from None


def run_workload(
    endpoint: Endpoint,
    model_name: str,
    requests: Mapping[int, JsonObject],
    validate_calls: CallValidator,
    progress: Callable[[str], None],
) -> tuple[WorkloadSummary, CheckResult]:
    """Send `requests`. The check fails if none succeeds, or if the server stops responding."""
    outcomes = _send_requests(endpoint, model_name, requests, progress)
    lines_by_problem: dict[str, list[str]] = {}
    responses: list[StreamedResponse] = []
    results_by_reply: list[list[str]] = []
    cut_count = 0
    for line_number, response in outcomes:
        if isinstance(response, RequestFailedError):
            lines_by_problem.setdefault(str(response), []).append(str(line_number))
            continue
        responses.append(response)
        schemas, is_cut = _get_tool_schemas(requests[line_number]), False
        results: list[str] = []
        for choice in response.choices.values():
            is_truncated = choice.finish_reason not in ("stop", "tool_calls")
            is_cut |= is_truncated
            results += validate_calls(choice.calls, schemas, is_truncated)
        cut_count += is_cut
        results_by_reply.append(results)
        for reason in sorted(set(results) - {"valid"}):
            lines_by_problem.setdefault(f"invalid call ({reason})", []).append(str(line_number))
    call_counts = Counter(result for results in results_by_reply for result in results)
    summary = WorkloadSummary(
        digest=hashlib.sha256(json.dumps(list(requests.values())).encode()).hexdigest(),
        requests=len(outcomes),
        errors=len(outcomes) - len(responses),
        cut_replies=cut_count,
        replies_with_calls=sum(map(bool, results_by_reply)),
        replies_with_invalid_calls=sum(
            bool({*results} - {"valid"}) for results in results_by_reply
        ),
        calls=call_counts.total(),
        valid_calls=call_counts["valid"],
        median_first_token_seconds=_compute_median(item.first_token_seconds for item in responses),
        median_tokens_per_second=_compute_median(item.tokens_per_second for item in responses),
    )
    failure = "" if responses else "every request failed"
    if len(outcomes) < len(requests):
        failure = f"stopped after {MAX_CONCURRENT_REQUESTS} consecutive timeouts"
    lines = [failure] if failure else []
    lines += (f"{label}: {text}" for label, text in summary.format_rows().items())
    lines += [
        f"line {format_truncated_list(line_numbers)}: {problem}"
        for problem, line_numbers in lines_by_problem.items()
    ][:_MAX_LISTED_PROBLEMS]
    return summary, CheckResult("requests", "failed" if failure else "passed", "\n".join(lines))


def _send_requests(
    endpoint: Endpoint,
    model_name: str,
    requests: Mapping[int, JsonObject],
    progress: Callable[[str], None],
) -> list[_Outcome]:
    def send_request(line_number: int) -> _Outcome:
        body = {**requests[line_number], "model": model_name}
        try:
            return _Outcome(line_number, stream_chat_request(endpoint, body))
        except RequestFailedError as error:
            return _Outcome(line_number, error)

    outcomes: list[_Outcome] = []
    timeout_count = 0
    progress(f"Checking {model_name}: requests")
    for outcome in map_concurrently(send_request, list(requests)):
        outcomes.append(outcome)
        if len(outcomes) % max(len(requests) // _PROGRESS_STEPS, MAX_CONCURRENT_REQUESTS) == 0:
            progress(f"Completed {len(outcomes)} of {len(requests)} requests")
        is_timeout = isinstance(outcome.response, RequestTimeoutError)
        timeout_count = timeout_count + 1 if is_timeout else 0
        if timeout_count == MAX_CONCURRENT_REQUESTS:
            break
    return sorted(outcomes, key=lambda outcome: outcome.line_number)


def _compute_median(values: Iterable[float | None]) -> float | None:
    measured = [value for value in values if value is not None]
    return statistics.median(measured) if measured else None
