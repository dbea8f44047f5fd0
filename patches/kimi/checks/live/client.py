"""A client that sends requests to a live server through one API, and records each turn."""

import json
from typing import NamedTuple

from kpatch.checks.http.endpoint import Endpoint, create_probe_id
from kpatch.checks.http.models import ServedModel, check_authorization

from ..harness import asgi_client
from ..harness.api_conversion import REQUEST_CONVERTERS, THINKING_OFF
from ..harness.builders import Json, build_user_message

_MAX_TOKENS = 4096
_FOLLOW_UP_MAX_TOKENS = 16


class Turn(NamedTuple):
    """One request and its response."""

    request: Json
    body: Json
    """The response body in the API's own format. For a stream, it is assembled from `events`."""
    normalized: Json
    """The response in the format that is common to all APIs."""
    events: list[Json]

    @property
    def output_token_count(self) -> int:
        usage = self.body["usage"]
        return int(usage.get("completion_tokens") or usage["output_tokens"])

    @property
    def prompt_token_count(self) -> int:
        """The number of prompt tokens of a non-streaming chat response."""
        return int(self.body["usage"]["prompt_tokens"])

    @property
    def is_truncated(self) -> bool:
        return bool(self.normalized["finish_reason"] == "length")

    @property
    def is_truncated_by_reasoning(self) -> bool:
        """Whether reasoning used up the token limit. It may be hidden, or be in the content."""
        content = self.normalized["content"] or ""
        is_empty = not (content or self.normalized["tool_calls"])
        has_reasoning = self.normalized["reasoning"] or is_empty or content.startswith("<think>")
        return self.is_truncated and bool(has_reasoning)

    @property
    def has_low_token_limit(self) -> bool:
        """Whether a small context or the server's own limit truncated a non-streaming response."""
        return self.is_truncated and self.output_token_count < _MAX_TOKENS


class ProbeClient:
    """A client for the API `api`. `turns` records every request that succeeded."""

    def __init__(self, endpoint: Endpoint, model: ServedModel, api: str) -> None:
        self.api = api
        self.turns: list[Turn] = []
        self.max_tokens = min(_MAX_TOKENS, (model.context_length or 2 * _MAX_TOKENS) // 2)
        self.context_length = model.context_length
        self.redact_api_key = endpoint.redact_api_key
        self._endpoint = endpoint
        self._model = model.name

    def send_message(
        self, text: str, *, enable_thinking: bool, stream: bool = False, **request: object
    ) -> Turn:
        """Send the user message `text`. `request` has further fields, in the chat format."""
        body = REQUEST_CONVERTERS[self.api](
            {
                "messages": [build_user_message(text)],
                "max_tokens": self.max_tokens,
                "temperature": 0.6,
                **request,
            }
        )
        return self._post_request(
            {**body, **({} if enable_thinking else THINKING_OFF[self.api]), "stream": stream}
        )

    def send_follow_up(self, turn: Turn, text: str) -> Turn:
        """Continue the conversation of `turn`.

        `text` is sent as the result of each tool call, or as a user message if there is no call.
        """
        ids = [call["id"] for call in turn.normalized["tool_calls"]]
        request = {key: value for key, value in turn.request.items() if key != "tool_choice"}
        # The history includes the output of `turn`, so its token limit may exceed a small context.
        limit_key = "max_output_tokens" if self.api == "responses" else "max_tokens"
        request[limit_key] = _FOLLOW_UP_MAX_TOKENS
        if self.api == "responses":
            results = [
                {"type": "function_call_output", "call_id": call_id, "output": text}
                for call_id in ids
            ]
            items = [
                *request["input"],
                *turn.body["output"],
                *(results or [build_user_message(text)]),
            ]
            return self._post_request({**request, "input": items})
        if self.api == "chat":
            assistant_message = {
                key: value for key, value in turn.body["choices"][0]["message"].items() if value
            }
            results = [
                {"role": "tool", "tool_call_id": call_id, "content": text} for call_id in ids
            ]
        else:
            assistant_message = {"role": "assistant", "content": turn.body["content"]}
            blocks = [
                {"type": "tool_result", "tool_use_id": call_id, "content": text} for call_id in ids
            ]
            results = [{"role": "user", "content": blocks}] if blocks else []
        history = [
            *request["messages"],
            {"content": "", **assistant_message},
            *(results or [build_user_message(text)]),
        ]
        return self._post_request({**request, "messages": history})

    def is_thinking_option_ignored(self) -> bool:
        """Return whether /tokenize gives the same prompt with thinking enabled and disabled.

        That is the case for the chat template of Kimi-K2-Thinking.
        """
        request = {"model": self._model, "messages": [build_user_message("Hi")]}
        enabled, disabled = (
            self._endpoint.send(
                "/tokenize", {**request, "chat_template_kwargs": {"thinking": thinking}}
            )
            for thinking in (True, False)
        )
        return enabled == disabled and enabled.status == 200 and '"tokens":' in enabled.text

    def is_k3(self) -> bool:
        """Return whether the prompt from /tokenize contains K3's separator token."""
        request = {
            "model": self._model,
            "messages": [build_user_message("Hi")],
            "return_token_strs": True,
        }
        return '"<|sep|>"' in self._endpoint.send("/tokenize", request).text

    def _post_request(self, request: Json) -> Turn:
        # /v1/responses reads the request id from the body, and not from the header.
        responses_fields = {"store": False, "request_id": f"resp_{create_probe_id()}"}
        api_fields = responses_fields if self.api == "responses" else {}
        response = self._endpoint.send(
            asgi_client.PATHS[self.api], {"model": self._model, **api_fields, **request}
        )
        check_authorization(self._endpoint, response)
        if response.status != 200 or response.is_html:
            raise AssertionError(response.summary)
        events = asgi_client.parse_events(response.text) if request["stream"] else []
        if events and self.api == "chat" and not response.text.rstrip().endswith("data: [DONE]"):
            raise AssertionError("the stream does not end with [DONE]")
        body = (
            asgi_client.assemble_response(self.api, events)
            if request["stream"]
            else json.loads(response.text)
        )
        turn = Turn(request, body, asgi_client.normalize_response(self.api, body), events)
        self.turns.append(turn)
        return turn
