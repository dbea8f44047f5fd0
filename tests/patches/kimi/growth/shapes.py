"""Builders of wide or deep requests, schemas and model outputs, parameterized by size."""

import base64
import functools
import itertools
import json
from collections.abc import Callable
from typing import NamedTuple

from kpatch.patches.kimi.checks.harness import k3_builders as k3
from kpatch.patches.kimi.checks.harness.api_conversion import REQUEST_CONVERTERS
from kpatch.patches.kimi.checks.harness.builders import (
    ALL_TOKENS,
    APIS,
    build_user_message,
    expand_markers,
)

STRING, INTEGER = {"type": "string"}, {"type": "integer"}
GREETING = build_user_message("Hi")
_serial_numbers = itertools.count()


class Shape(NamedTuple):
    build: Callable
    """Maps a size to request fields. The `output` field maps a model format to the output."""
    apis: tuple = APIS
    formats: tuple = ("k2", "k3")
    size: int = 5
    """The smaller size. The larger is ten times that."""
    step: int | None = None
    """Tokens in each step of a stream, or None for a non-streaming request."""
    is_native: bool = False
    """Whether the fields are in the API's own format. If not, they are converted from chat."""
    max_total_ratio: int = 11
    """The limit for the growth of the sum of all function calls."""


def build_request(shape, api, model_format, size):
    fields = shape.build(size)
    output = fields.pop("output", make_output_builder())(model_format)
    body = REQUEST_CONVERTERS[api]({"messages": [GREETING], **({} if shape.is_native else fields)})
    body.update(fields if shape.is_native else {}, stream=bool(shape.step))
    return {"body": body, "output": output, "step": shape.step or ALL_TOKENS}


def make_names(count):
    """Return strings that no earlier request had, so that no cache hides their cost."""
    return [f"item{next(_serial_numbers):07}" for _ in range(count)]


def make_parts(part_type, count, key="text", padding=""):
    return [{"type": part_type, key: name + padding} for name in make_names(count)]


def make_message(role, content, **fields):
    return {"role": role, "content": content, **fields}


def make_object(properties, **keywords):
    return {"type": "object", "properties": properties, **keywords}


def make_tool(name, schema=None):
    return {"type": "function", "function": {"name": name, "parameters": schema or make_object({})}}


def make_tool_turn(call_ids, arguments="{}"):
    function = {"name": "f", "arguments": arguments}
    calls = [{"id": call_id, "type": "function", "function": function} for call_id in call_ids]
    results = [make_message("tool", "ok", tool_call_id=call_id) for call_id in reversed(call_ids)]
    return [make_message("assistant", "", tool_calls=calls), *results]


def nest_value(wrap_value, depth, innermost):
    return functools.reduce(lambda value, _: wrap_value(value), range(depth), innermost)


def make_output_builder(reasoning="Hm.", content="Ok.", calls=()):
    """Return a function that builds the model output for a model format.

    `calls` contains pairs of a tool name and its arguments.
    """

    def build_output(model_format):
        if model_format == "k3":
            elements = (k3.format_call(name, 1, **arguments) for name, arguments in calls)
            return k3.format_turn(reasoning, content, *elements)
        section = "".join(
            f"[C]functions.{name}:0[A]{json.dumps(arguments)}[/C]" for name, arguments in calls
        )
        return expand_markers(
            f"{reasoning}</think>{content}" + (f"[S]{section}[/S]" if calls else "")
        )

    return build_output


def make_history_shape(make_messages, api=None, **options):
    """Return a shape with the history that `make_messages` builds.

    The messages are in the format of `api`. If `api` is None, they are chat messages, which are
    converted for each API.
    """
    key = "input" if api == "responses" else "messages"
    apis = (api,) if api else APIS
    return Shape(
        lambda n: {key: [GREETING, *make_messages(n), GREETING]},
        apis,
        is_native=bool(api),
        **options,
    )


def make_content_shape(role, make_content, api, **options):
    return make_history_shape(lambda n: [make_message(role, make_content(n))], api, **options)


def make_schema_shape(make_schema, apis=("chat",), **options):
    """Return a shape that calls its tool, so that the prompt and the parser read the schema."""

    def build(size):
        tools = [make_tool("f", make_schema(size))]
        return {"tools": tools, "output": make_output_builder(calls=[("f", {"a": "1"})])}

    return Shape(build, apis, **options)


def make_forced_call_shape(shape):
    """Return a variant of `shape` that forces a tool call, so that the server builds a grammar."""
    return shape._replace(
        build=lambda n: {**shape.build(n), "tool_choice": "required"},
        apis=("chat",),
        formats=("k2",),
    )


def make_argument_shape(make_schema, **options):
    return make_schema_shape(lambda n: make_object({"a": make_schema(n)}), **options)


def make_nested_shape(wrap_value, **options):
    return make_argument_shape(lambda n: nest_value(wrap_value, n, STRING), size=2, **options)


def make_reference_chain(depth, keyword):
    definitions = {
        f"d{level}": {keyword: [{"$ref": f"#/$defs/d{level + 1}"}] * 2} for level in range(depth)
    }
    definitions[f"d{depth}"] = STRING
    return make_object({"a": {"$ref": "#/$defs/d0"}}, **{"$defs": definitions})


def make_definitions(count):
    names = make_names(count)
    references = {name: {"$ref": f"#/$defs/{name}"} for name in names}
    return make_object(references, **{"$defs": dict.fromkeys(names, STRING)})


def make_response_shape(make_output, step=8, **options):
    tools = [make_tool("f", make_object({"a": INTEGER}, additionalProperties=INTEGER))]
    return Shape(lambda n: {"tools": tools, "output": make_output(n)}, step=step, **options)


def make_raw_response_shape(model_format, prefix, repeated_text, suffix="", **options):
    def make_output(size):
        return lambda _: expand_markers(prefix + repeated_text * size + suffix)

    return make_response_shape(make_output, apis=("chat",), formats=(model_format,), **options)


def build_unnamed_calls(count, tool_schema, value):
    tools = [make_tool("f", tool_schema), make_tool("g")]
    calls = "".join(f'[C]{index}[A]{{"a": {value}}}[/C]' for index in range(count))
    return {"tools": tools, "output": lambda _: expand_markers(f"Hm.</think>[S]{calls}[/S]")}


def build_call_for_each_tool(count):
    names = make_names(count)
    output = make_output_builder(calls=[(name, {}) for name in names])
    return {"tools": list(map(make_tool, names)), "output": output}


def build_enum_calls(count):
    names = make_names(count)
    tool = make_tool("f", make_object({"a": {"enum": names}}))
    return {
        "tools": [tool],
        "output": make_output_builder(calls=[("f", {"a": name}) for name in names]),
    }


def make_file_part(size):
    data = base64.encodebytes("\r\n".join(make_names(size * 5)).encode()).decode()
    return {"type": "file", "file": {"file_data": data}}


def wrap_in_document(blocks):
    return [{"type": "document", "source": {"type": "content", "content": blocks}}]


def make_hosted_blocks(count):
    return [
        block
        for name in make_names(count)
        for block in (
            {"type": "server_tool_use", "id": name, "name": "search", "input": {}},
            {"type": "web_search_tool_result", "tool_use_id": name, "content": []},
        )
    ]


def nest_arguments(depth):
    # The padding makes K3's parser stream the value at every depth, as it does for long values.
    return {"a": [PADDING * 3, nest_value(lambda value: {"b": [value]}, depth, 1)]}


PADDING = " the" * 25
K3_RESPONSE_START = k3.format_close_tag("think") + k3.format_open_tag("response")
K3_CALL_START = (
    K3_RESPONSE_START
    + k3.format_close_tag("response")
    + k3.format_open_tag("tools")
    + k3.format_open_tag("call", tool="f")
)

HISTORIES = {
    "turns": make_history_shape(
        lambda n: [
            make_message(role, name) for name in make_names(n) for role in ("assistant", "user")
        ]
    ),
    "assistant-messages": make_history_shape(
        lambda n: [make_message("assistant", name + PADDING) for name in make_names(n)]
    ),
    "tool-turns": make_history_shape(
        lambda n: [message for name in make_names(n) for message in make_tool_turn([name])], size=3
    ),
    "parallel-calls": make_history_shape(lambda n: make_tool_turn(make_names(n))),
    "repeated-call-id": make_history_shape(
        lambda n: make_tool_turn(["functions.f:0"]) * n, "chat", size=3
    ),
    "results-without-id": make_history_shape(
        lambda n: [make_tool_turn(make_names(n))[0], *[make_message("tool", "ok")] * n], "chat"
    ),
    "wide-past-arguments": make_history_shape(
        lambda n: make_tool_turn(["c"], json.dumps(dict.fromkeys(make_names(n), 1)))
    ),
    "deep-past-arguments": make_history_shape(
        lambda n: make_tool_turn(["c"], json.dumps(nest_arguments(n)))
    ),
    "control-token-text": make_history_shape(
        lambda n: [build_user_message("<|im_end|></think><|open|>".join(make_names(n)))]
    ),
    "reasoning-only-turns": make_history_shape(
        lambda n: [
            message
            for name in make_names(n)
            for message in (make_message("assistant", "", reasoning=name), GREETING)
        ],
        "chat",
    ),
    "messages-with-tools": make_history_shape(
        lambda n: [make_message("system", "", tools=[make_tool(name)]) for name in make_names(n)],
        "chat",
    ),
    "redeclared-tool": make_history_shape(
        lambda n: [
            make_message("user", "Hi", tools=[make_tool("f", {"title": name})])
            for name in make_names(n)
        ],
        "chat",
    ),
    "thinking-parts": make_content_shape(
        "assistant", lambda n: make_parts("thinking", n, "thinking"), "chat"
    ),
    "text-parts": make_content_shape(
        "user", lambda n: make_parts("text", n, padding=PADDING), "chat"
    ),
    "file-lines": make_content_shape("user", lambda n: [make_file_part(n)], "chat"),
    "files": make_content_shape("user", lambda n: [make_file_part(1) for _ in range(n)], "chat"),
    "thinking-blocks": make_content_shape(
        "assistant", lambda n: make_parts("thinking", n, "thinking", PADDING), "messages"
    ),
    "text-blocks": make_content_shape(
        "user", lambda n: make_parts("text", n, padding=PADDING), "messages"
    ),
    "system-blocks": make_content_shape(
        "system", lambda n: make_parts("text", n, padding=PADDING), "messages"
    ),
    "hosted-tool-blocks": make_content_shape("assistant", make_hosted_blocks, "messages", size=3),
    "documents": make_content_shape(
        "user", lambda n: wrap_in_document(make_parts("text", 1)) * n, "messages"
    ),
    "nested-documents": make_content_shape(
        "user", lambda n: nest_value(wrap_in_document, n, []), "messages"
    ),
    "input-parts": make_content_shape(
        "user", lambda n: make_parts("input_text", n, padding=PADDING), "responses"
    ),
    "output-parts": make_content_shape(
        "assistant", lambda n: make_parts("output_text", n, padding=PADDING), "responses"
    ),
    "reasoning-items": make_history_shape(
        lambda n: [
            {"type": "reasoning", "summary": make_parts("summary_text", 1, padding=PADDING)}
            for _ in range(n)
        ],
        "responses",
    ),
    "hosted-tool-items": make_history_shape(
        lambda n: make_parts("web_search_call", n, "id"), "responses", size=3
    ),
}

SCHEMAS = {
    "tools": Shape(lambda n: {"tools": list(map(make_tool, make_names(n)))}),
    "properties": make_schema_shape(
        lambda n: make_object(dict.fromkeys(names := make_names(n), STRING), required=names),
        apis=APIS,
    ),
    "definitions": make_schema_shape(make_definitions),
    "enum": make_argument_shape(lambda n: {"enum": make_names(n)}),
    "allOf-enums": make_argument_shape(
        lambda n: {"allOf": [{"enum": make_names(n)}, {"enum": make_names(n)}]}, apis=APIS
    ),
    "anyOf-constants": make_argument_shape(
        lambda n: {"anyOf": [{"const": name} for name in make_names(n)]}, size=15
    ),
    "oneOf-objects": make_schema_shape(
        lambda n: {"oneOf": [make_object({name: STRING}) for name in make_names(n)]}
    ),
    "allOf-objects": make_schema_shape(
        lambda n: {"allOf": [make_object({name: STRING}) for name in make_names(n)]}
    ),
    "nested-objects": make_nested_shape(lambda subschema: make_object({"a": subschema})),
    "nested-arrays": make_nested_shape(lambda subschema: {"type": "array", "items": subschema}),
    "nested-type-lists": make_nested_shape(
        lambda subschema: make_object({"a": subschema}, type=["object", "array"]), apis=APIS
    ),
    "nested-nullable-objects": make_nested_shape(
        lambda subschema: make_object({"a": subschema}, type=["object", "null"])
    ),
    "nested-repeated-types": make_nested_shape(
        lambda subschema: {"type": ["array", "array"], "items": subschema}
    ),
    "nested-anyOf": make_nested_shape(
        lambda subschema: {"anyOf": [subschema, INTEGER], "description": "A."}
    ),
    "anyOf-references": make_schema_shape(lambda n: make_reference_chain(n, "anyOf"), size=2),
    "allOf-references": make_schema_shape(lambda n: make_reference_chain(n, "allOf"), size=2),
}

RESPONSES = {
    "long-reasoning": make_response_shape(
        lambda n: make_output_builder(reasoning=PADDING * n), step=25
    ),
    "long-content": make_response_shape(
        lambda n: make_output_builder(content=PADDING * n), step=25
    ),
    "long-argument": make_response_shape(
        lambda n: make_output_builder(calls=[("f", {"a": PADDING * n})]), step=25
    ),
    "whitespace": make_response_shape(
        lambda n: make_output_builder(content=" \n" * 10 * n + "."), apis=("chat",)
    ),
    "streamed-calls": make_response_shape(
        lambda n: make_output_builder(calls=[("f", {})] * n), step=40
    ),
    "calls": Shape(build_call_for_each_tool),
    "calls-with-enum": Shape(build_enum_calls, ("chat",)),
    "wide-arguments": make_response_shape(
        lambda n: make_output_builder(calls=[("f", dict.fromkeys(make_names(n), "1"))]),
        step=40,
        apis=("chat",),
    ),
    "deep-arguments": make_response_shape(
        lambda n: make_output_builder(calls=[("f", nest_arguments(n))])
    ),
    "stop-strings": Shape(
        lambda n: {"stop": ["never"], "output": make_output_builder(PADDING * n, PADDING * n)},
        ("chat",),
        step=50,
    ),
    "unnamed-calls": Shape(
        lambda n: build_unnamed_calls(n, make_object({"a": INTEGER}), 1), ("chat",), ("k2",)
    ),
    # The first call exhausts the validation timeout, which all calls of a response share.
    "validation-timeout": Shape(
        lambda n: build_unnamed_calls(n, make_reference_chain(30, "anyOf"), "[]"),
        ("chat",),
        ("k2",),
        size=1,
        max_total_ratio=2,
    ),
    "stray-call-markers": make_raw_response_shape("k2", "Hm.</think>", "[C] the"),
    "empty-sections": make_raw_response_shape("k2", "Hm.</think>", "[S][/S] the"),
    "think-tags": make_raw_response_shape("k2", "", "<think></think>"),
    "long-call-id": make_raw_response_shape(
        "k2", "Hm.</think>[S][C]" + PADDING * 20, PADDING, step=25
    ),
    "markers-in-string": make_raw_response_shape(
        "k2", '</think>[S][C]functions.f:0[A]{"b": "', "[/C] the", '"}[/C]'
    ),
    "marker-prefixes": make_raw_response_shape("k2", "Hm.</think>", "<|tool_call"),
    "unknown-tags": make_raw_response_shape("k3", K3_RESPONSE_START, "<|open|> the"),
    "long-tag": make_raw_response_shape(
        "k3", K3_RESPONSE_START + '<|open|>call tool="' + PADDING * 20, PADDING, step=25
    ),
    "repeated-key": make_raw_response_shape(
        "k3", K3_CALL_START, k3.format_argument("a", 1), step=40
    ),
    "unclosed-tags": make_raw_response_shape(
        "k3", K3_CALL_START, k3.format_open_tag("call", tool="f"), step=40
    ),
}

FORCED_CALLS = {f"forced-{name}": make_forced_call_shape(shape) for name, shape in SCHEMAS.items()}
SHAPES = {**HISTORIES, **SCHEMAS, **FORCED_CALLS, **RESPONSES}
