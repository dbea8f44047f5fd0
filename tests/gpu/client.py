"""Send the GPU tests' chat requests to a server, and classify the responses."""

import json
import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import httpx
import jsonschema

from kpatch.patches.kimi.checks.harness import asgi_client

TIMEOUT_SECONDS = 120
WEATHER_TOOL = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "parameters": {"type": "object", "properties": {"city": {"type": "string"}}},
    },
}
ORDER_SCHEMA = {
    "type": "object",
    "properties": {
        "size": {"enum": ["S", "M", "L"]},
        "count": {"type": "integer", "minimum": 1, "maximum": 9},
        "note": {"type": "string", "maxLength": 12},
    },
    "required": ["size", "count", "note"],
    "additionalProperties": False,
}
_ORDER_FUNCTION = {"name": "order", "parameters": ORDER_SCHEMA}
_ORDER_TOOL = {"type": "function", "function": _ORDER_FUNCTION}
CONSTRAINTS = {
    "strict": {"tools": [{"type": "function", "function": {**_ORDER_FUNCTION, "strict": True}}]},
    "required": {"tools": [_ORDER_TOOL], "tool_choice": "required"},
    "named": {
        "tools": [_ORDER_TOOL],
        "tool_choice": {"type": "function", "function": {"name": "order"}},
    },
}


class ChatClient:
    """A client that sends `prompt` as the only message of each request."""

    def __init__(self, url, prompt):
        self._http = httpx.Client(base_url=url, timeout=TIMEOUT_SECONDS, trust_env=False)
        self._messages = [{"role": "user", "content": prompt}]

    def close(self):
        self._http.close()

    def is_healthy(self):
        try:
            return self._http.get("/health").is_success
        except httpx.TransportError:
            return False

    def get_metric(self, name):
        """Return the sum of the metric `vllm:NAME` over all labels."""
        text = self._http.get("/metrics").text
        return sum(map(float, re.findall(rf"^vllm:{name}{{.*}} (\S+)$", text, re.MULTILINE)))

    def send_chat(self, *, stream, **fields):
        """Return the response's reasoning, content, tool calls and finish reason."""
        body = {"model": "kimi", "messages": self._messages, "max_tokens": 400, "stream": stream}
        response = self._http.post("/v1/chat/completions", json=body | fields).raise_for_status()
        if not stream:
            return asgi_client.normalize_response("chat", response.json())
        events = asgi_client.parse_events(response.text)
        return asgi_client.normalize_response("chat", asgi_client.assemble_response("chat", events))

    def request_weather_call(self, *, stream):
        """Return the finish reason, and the name and arguments of each tool call."""
        response = self.send_chat(stream=stream, tools=[WEATHER_TOOL], temperature=0)
        calls = [(call["name"], call["arguments"]) for call in response["tool_calls"]]
        return response["finish_reason"], calls

    def count_outcomes(self, constraint, request_count):
        """Send concurrent requests at temperature 1, half of them streaming, and count outcomes."""

        def get_outcome(seed):
            fields = {"seed": seed, "temperature": 1, **CONSTRAINTS[constraint]}
            try:
                return classify_response(self.send_chat(stream=seed % 2 == 0, **fields))
            except (httpx.HTTPError, AssertionError):  # AssertionError reports an error event.
                return "error"

        with ThreadPoolExecutor(request_count) as pool:
            return Counter(pool.map(get_outcome, range(request_count)))


def classify_response(response):
    """Return `truncated`, `no call`, `invalid` or `valid` for a request with the `order` tool."""
    if response["finish_reason"] == "length":
        return "truncated"
    if not response["tool_calls"]:
        return "no call"
    return "valid" if all(map(is_valid_call, response["tool_calls"])) else "invalid"


def is_valid_call(call):
    try:
        jsonschema.validate(json.loads(call["arguments"]), ORDER_SCHEMA)
    except (ValueError, jsonschema.ValidationError):
        return False
    return call["name"] == "order"
