"""Send multi-turn requests to a test server in the format of each API, as an agent does."""

from pathlib import Path
from typing import NamedTuple

from kpatch.patches.kimi.checks.harness import asgi_client
from kpatch.patches.kimi.checks.harness.api_conversion import REQUEST_CONVERTERS
from kpatch.patches.kimi.checks.harness.builders import (
    build_tool,
    build_user_message,
    expand_markers,
)

DRIVER = Path(__file__).with_name("driver.py")
TOOLS = [build_tool("weather"), build_tool("fs.read-file")]
GREETING = build_user_message("Hi")
_ABBREVIATIONS = {
    "<|im_user|>": "",
    "<|im_assistant|>": "",
    "<|im_system|>": "",
    "<|im_middle|>": ": ",
    **{
        expand_markers(abbreviation): abbreviation
        for abbreviation in ("[S]", "[/S]", "[C]", "[A]", "[/C]")
    },
}


class ApiResponse(NamedTuple):
    status: int
    body: dict
    prompt: str | None
    control_tokens: list[str]
    """The prompt's control tokens."""

    @property
    def turns(self):
        """The prompt's turns with abbreviated tokens, without the tools and generation prompt."""
        assert self.status == 200, self.body
        text = self.prompt
        for token, abbreviation in _ABBREVIATIONS.items():
            text = text.replace(token, abbreviation)
        return [turn for turn in text.split("<|im_end|>")[:-1] if "tool_declare" not in turn]


def build_first_request(api, **fields):
    return {**REQUEST_CONVERTERS[api]({"messages": [GREETING], "tools": TOOLS}), **fields}


def post_request(server, api, body, output="Hm.</think>Fine.", finish="stop", step=None, **options):
    """Post `body` to `api`, with `output` as the model's output, and return an `ApiResponse`.

    If `step` is set, the response is streamed with `step` tokens per step, and the returned body is
    assembled from the events.
    """
    result = server.run_in_server(
        DRIVER,
        "post_request",
        options.get("settings"),
        path=options.get("path", asgi_client.PATHS[api]),
        body={"model": "kimi", "stream": bool(step), **body},
        output=expand_markers(output),
        finish=finish,
        step=step,
    )
    response_body = result["body"] or _assemble_response(api, result["events"])
    return ApiResponse(result["status"], response_body, result["prompt"], result["controls"])


def build_next_request(api, body, response):
    """Return the request that follows `body` in an agent's loop.

    It appends the unchanged `response`, and then a result for each tool call. If there are no tool
    calls, it appends a user message.
    """
    call_ids = [call["id"] for call in asgi_client.normalize_response(api, response)["tool_calls"]]
    if api == "chat":
        results = [
            {"role": "tool", "tool_call_id": call_id, "content": "ok"} for call_id in call_ids
        ] or [GREETING]
        assistant_message = {**response["choices"][0]["message"], "role": "assistant"}
        return {**body, "messages": [*body["messages"], assistant_message, *results]}
    if api == "messages":
        results = [
            {"type": "tool_result", "tool_use_id": call_id, "content": "ok"} for call_id in call_ids
        ]
        turns = [
            {"role": "assistant", "content": response["content"]},
            build_user_message(results or "Hi"),
        ]
        return {**body, "messages": [*body["messages"], *turns]}
    results = [
        {"type": "function_call_output", "call_id": call_id, "output": "ok"} for call_id in call_ids
    ]
    return {**body, "input": [*body["input"], *response["output"], *(results or [GREETING])]}


def _assemble_response(api, events):
    return (
        events[-1]["response"] if api == "responses" else asgi_client.assemble_response(api, events)
    )
