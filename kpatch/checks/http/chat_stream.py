"""Send one streaming chat request, and assemble and time its response."""

import json
import time
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from kpatch.checks.http.endpoint import Endpoint, RequestFailedError
from kpatch.checks.http.models import check_authorization

_OUTPUT_KEYS = ("content", "reasoning", "reasoning_content", "tool_calls")


@dataclass
class StreamedChoice:
    finish_reason: str | None = None
    call_fragments: dict[int, tuple[list[str], list[str]]] = field(default_factory=dict)
    """The fragments of the name and of the arguments, by call index."""

    @property
    def calls(self) -> list[tuple[str, str]]:
        """The name and the arguments of each tool call."""
        return [("".join(name), "".join(text)) for name, text in self.call_fragments.values()]


@dataclass
class StreamedResponse:
    choices: dict[int, StreamedChoice] = field(default_factory=lambda: defaultdict(StreamedChoice))
    output_token_count: int = 0
    first_token_seconds: float | None = None
    last_token_seconds: float = 0

    @property
    def tokens_per_second(self) -> float | None:
        """The output rate after the first token, or None if all tokens came in one chunk."""
        if self.first_token_seconds is None or self.output_token_count < 2:
            return None
        duration = self.last_token_seconds - self.first_token_seconds
        return (self.output_token_count - 1) / duration if duration else None

    def add_chunk(self, chunk: dict[str, Any], elapsed_seconds: float) -> None:
        if usage := chunk.get("usage"):
            self.output_token_count = int(usage["completion_tokens"])
        for chunk_choice in chunk["choices"]:
            choice, delta = self.choices[chunk_choice.get("index", 0)], chunk_choice["delta"]
            choice.finish_reason = chunk_choice.get("finish_reason") or choice.finish_reason
            if any(map(delta.get, _OUTPUT_KEYS)):
                self.last_token_seconds = elapsed_seconds
                if self.first_token_seconds is None:
                    self.first_token_seconds = elapsed_seconds
            for call in delta.get("tool_calls") or ():
                name, arguments = choice.call_fragments.setdefault(call["index"], ([], []))
                function = call.get("function") or {}
                name.append(str(function.get("name") or ""))
                arguments.append(str(function.get("arguments") or ""))


def stream_chat_request(endpoint: Endpoint, body: dict[str, Any]) -> StreamedResponse:
    """Send `body` as a stream. Raise `RequestFailedError` unless every choice finishes."""
    start_time = time.perf_counter()
    timed_lines: list[tuple[bytes, float]] = []
    http_response = endpoint.stream(
        "/v1/chat/completions",
        {**body, "stream": True, "stream_options": {"include_usage": True}},
        lambda line: timed_lines.append((line, time.perf_counter() - start_time)),
    )
    check_authorization(endpoint, http_response)
    if http_response.status != 200:
        raise RequestFailedError(http_response.summary)
    response = StreamedResponse()
    try:
        for line, elapsed_seconds in timed_lines:
            if line.startswith(b"data:") and (data := line[5:].strip()) != b"[DONE]":
                if error := (chunk := json.loads(data)).get("error"):
                    message = endpoint.redact_api_key(json.dumps(error, ensure_ascii=False))
                    raise RequestFailedError(f"the stream contains an error: {message:.300}")
                response.add_chunk(chunk, elapsed_seconds)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise RequestFailedError(f"a chunk is malformed ({type(error).__name__})") from None
    finish_reasons = [choice.finish_reason for choice in response.choices.values()]
    if not (finish_reasons and all(finish_reasons)):
        raise RequestFailedError("the stream ended without a finish reason")
    if "abort" in finish_reasons or "error" in finish_reasons:
        raise RequestFailedError("the engine aborted the response")
    return response
