"""Builders for Kimi-K3 model output, and the server options for K3."""

import json

EOS = "<|end_of_msg|>"
CONTROL_TOKENS = (EOS, "<|open|>", "<|close|>", "<|sep|>")
PARSER = "kimi_k3"
FLAGS = ("--tokenizer-mode", "kimi_k3")  # vLLM selects this mode itself for the real model.
_JSON_TYPES = {str: "string", bool: "boolean", int: "number", float: "number", dict: "object"}


def format_open_tag(name: str, **attributes: object) -> str:
    attribute_text = "".join(
        f' {key}="{_escape_attribute(value)}"' for key, value in attributes.items()
    )
    return f"<|open|>{name}{attribute_text}<|sep|>"


def _escape_attribute(value: object) -> str:
    return escape_control_tokens(str(value).replace("&", "&amp;").replace('"', "&quot;"))


def format_close_tag(name: str) -> str:
    return f"<|close|>{name}<|sep|>"


def escape_control_tokens(text: str) -> str:
    """Insert a token boundary (NUL) into each control token, so that it is ordinary text."""
    return text.replace("<|", "<\0|")


def format_argument(key: str, value: object, type_name: str | None = None) -> str:
    """Return an `argument` element. `type_name` overrides the type that is derived from `value`."""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    type_name = type_name or ("null" if value is None else _JSON_TYPES.get(type(value), "array"))
    return (
        format_open_tag("argument", key=key, type=type_name)
        + escape_control_tokens(text)
        + format_close_tag("argument")
    )


def format_call(name: str, index: int = 1, /, **values: object) -> str:
    arguments = "".join(format_argument(key, value) for key, value in values.items())
    return format_open_tag("call", tool=name, index=index) + arguments + format_close_tag("call")


def format_turn(reasoning: str | None, content: str = "", *calls: str) -> str:
    """Return a well-formed model output. If `reasoning` is None, thinking is disabled."""
    prefix = (
        ""
        if reasoning is None
        else escape_control_tokens(reasoning)
        + format_close_tag("think")
        + format_open_tag("response")
    )
    tools = format_open_tag("tools") + "".join(calls) + format_close_tag("tools") if calls else ""
    return (
        prefix
        + escape_control_tokens(content)
        + format_close_tag("response")
        + tools
        + format_close_tag("message")
    )
