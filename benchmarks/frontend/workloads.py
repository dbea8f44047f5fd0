"""The requests and the model outputs that the benchmark sends. Their text is Python's library."""

import functools
import json
import sysconfig
from pathlib import Path

from kpatch.patches.kimi.checks.harness import k3_builders
from kpatch.patches.kimi.checks.harness.api_conversion import REQUEST_CONVERTERS
from kpatch.patches.kimi.checks.harness.builders import build_user_message

_PARAMETERS = {
    "type": "object",
    "properties": {"path": {"type": "string", "description": "The file."}},
}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": f"tool{index}",
            "description": "Reads a file. " * 20,
            "parameters": _PARAMETERS,
        },
    }
    for index in range(30)
]
_OUTPUT_CHARACTER_COUNT = 12_000


@functools.cache
def read_library_text():
    paths = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    return "".join(path.read_text(encoding="utf-8") for path in paths)


def build_conversation(script, seed, turn_count, result_size):
    """Return `turn_count` tool calls, each with a result of `result_size` characters.

    Conversations with different values of `seed` have no message in common.
    """
    text = read_library_text()
    messages = [build_user_message(f"Fix bug {seed}. {script}")]
    for index in range(turn_count):
        call_id = f"functions.tool0:{index}"
        start = (index * result_size + seed * 7919) % (len(text) - result_size)
        function = {"name": "tool0", "arguments": json.dumps({"path": f"{seed}/{index}.py"})}
        call = {"id": call_id, "type": "function", "function": function}
        result = f"# {seed}\n{text[start : start + result_size]}"
        messages += [
            {
                "role": "assistant",
                "content": "",
                "reasoning": f"Read {seed}/{index}.",
                "tool_calls": [call],
            },
            {"role": "tool", "tool_call_id": call_id, "content": result},
        ]
    return messages


def build_request_body(api, messages, **chat_fields):
    """Return the JSON of a streaming request. Only the chat API gets `chat_fields`."""
    request = {"model": "kimi", "messages": messages, "tools": TOOLS, "max_tokens": 9000}
    if api == "chat":
        request |= {"stream_options": {"include_usage": True}, **chat_fields}
    return json.dumps({**REQUEST_CONVERTERS[api](request), "stream": True}).encode()


def format_output(family, part):
    """Return a model output whose `part` is long: "reasoning", "content", "arguments" or None."""
    long_text = read_library_text()[:_OUTPUT_CHARACTER_COUNT].replace("<", "").replace("[", "(")
    reasoning = long_text if part == "reasoning" else "Hm."
    content = {"content": long_text, "arguments": ""}.get(part, "Done.")
    if family == "k3":
        calls = [k3_builders.format_call("tool0", path=long_text)] if part == "arguments" else []
        return k3_builders.format_turn(reasoning, content, *calls)
    if part == "arguments":
        content = f"[S][C]functions.tool0:0[A]{json.dumps({'path': long_text})}[/C][/S]"
    return f"{reasoning}</think>{content}"
