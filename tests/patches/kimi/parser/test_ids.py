"""Tests how K2's parser selects a call's tool and assigns its id."""

import json

import pytest

from kpatch.patches.kimi.runtime.parsing.tools import Tool
from tests.patches.kimi.parser.driver import (
    TOOLS,
    build_tool,
    create_parser,
    feed_output,
    parse_output,
)

READ_ID = "functions.read:0"
ERASE = Tool("erase", {"properties": {"verb": {"const": "erase"}, "path": {}}})
RELAY = Tool("relay", {"type": "object", "additionalProperties": {"type": "string"}})


def build_typed_tool(name, **schema):
    return Tool(name, {"properties": {"n": schema}})


@pytest.mark.parametrize(
    ("call_id", "name"),
    [
        *((raw_id, "read") for raw_id in ("read", "read:3", "functions.read", '"read:1c9f"')),
        *((raw_id, "read") for raw_id in ("functions_read_3", "functionsread3", " read :3")),
        ("functionsread23", "read2"),
        ("functionsread2", "read"),
        ("read2:3", "read2"),
        ("functions.fs.list-dir", "fs.list-dir"),
        ("functions_fs_list_dir_3", "fs.list-dir"),
        ("functions_fs_list-dir_3", "fs.list-dir"),
        ("functionsfslistdir3", "fs.list-dir"),
        ("functions_help:1", "functions_help"),
        # These names are not declared, although they are similar to a declared name.
        *((f"{name}:3", name) for name in ("Read", "read3", "read_3", "re-ad", "call_user")),
        *((name, name) for name in ("add", "b64", "face", "read_file", "mcp__x__y")),
        ("functions.erase", "erase"),
        ("functions_read_file_3", "read_file"),
        ("functionserase3", "erase"),
    ],
)
def test_extracts_name_from_malformed_id(call_id, name):
    tools = (*TOOLS, build_tool("read2"), build_tool("functions_help"))
    actual = parse_output(
        f"[C]{READ_ID}[A][/C][C]{call_id}[A]{{}}[/C]", tools=tools, previous_call_ids=tuple("abcd")
    )
    assert actual[1] == (f"functions.{name}:5", "{}")


@pytest.mark.parametrize(
    "call_id",
    [
        *("7", "1c9f", "a1b2", "deadbeef", "0x1F", "call_3", "call_abc", "call_3:0", "call:0"),
        *("toolu_01Ab", "chatcmpl-tool-9f", "functions.:0", "functions_3", "functions.1c9f"),
        "f81d4fae-7dec-11d0-a765-00a0c91e6bf6",
    ],
)
def test_opaque_id_selects_only_tool(call_id):
    (delta,) = feed_output(create_parser(tools=TOOLS[:1]), f"[C]{call_id}[A]")
    assert delta.id == READ_ID


def test_empty_id_selects_only_tool_at_brace():
    parser = create_parser(tools=TOOLS[:1])
    assert feed_output(parser, "[C][A]") == []
    assert [(delta.id, delta.text) for delta in feed_output(parser, "{")] == [(READ_ID, "{")]


@pytest.mark.parametrize("call_id", ["erase it all", "erase(a)", "x" * 600])
def test_invalid_id_disables_inference(call_id):
    assert parse_output(f"[C]{call_id}[A]{{}}[/C]", tools=TOOLS[:1]) == [("content", "{}")]


BACKTRACKING_ARGUMENTS = {"n": "a" * 40 + "!"}
UNION = Tool(
    "union", {"oneOf": [build_tool("", "path").parameters, build_tool("", "url").parameters]}
)


@pytest.mark.parametrize(
    ("arguments", "tools", "name"),
    [
        ('{"path": "a"}', TOOLS, None),
        ('{"path": "a", "te\\u0078t": "b"}', TOOLS, "write"),
        ('{"text": "b"}', TOOLS, None),
        ("{}", TOOLS, None),
        ('{"directory": "a"}', TOOLS, "fs.list-dir"),
        ('{"extra": 1, "directory": "a"}', TOOLS, None),
        ('{"a": 1}', (build_tool("f", "a"), Tool("g", {"type": "object"})), "f"),
        ('{"b": 1}', (build_tool("f", "a"), Tool("g", {"type": "object"})), None),
        ('{"path": "a"}', (ERASE, UNION), None),
        ("[1, 2]", TOOLS, None),
        ('{"directory": a}', TOOLS, None),
        ('{"verb": "erase"}', (ERASE, RELAY), None),
        ('{"verb": "erase"}', (ERASE, *TOOLS), "erase"),
        ('{"path": "a", "verb": "read"}', (ERASE, RELAY), "relay"),
        ('{"path": "a", "verb": "read"}', (ERASE, build_tool("f", "a")), None),
        ('{"n": 2}', (build_typed_tool("f", enum=[1]), build_typed_tool("g", enum=[2, 3])), "g"),
        ('{"n": true}', (build_typed_tool("f", enum=[1]), build_typed_tool("g", const=0)), None),
        (
            '{"n": 5}',
            (build_typed_tool("f", type="string"), build_typed_tool("g", type="integer")),
            None,
        ),
        ('{"n": 5}', (build_typed_tool("f", maximum=4), ERASE), None),
        ('{"n": [1]}', (build_typed_tool("f", items={"type": "string"}), ERASE), None),
        ('{"n": "é"}', (build_typed_tool("f", pattern=r"^\p{L}$"), ERASE), "f"),
        (
            json.dumps(BACKTRACKING_ARGUMENTS),
            (build_typed_tool("f", pattern="^(a|a)+$"), ERASE),
            None,
        ),
        ('{"n": 5}', (build_typed_tool("f", **{"$ref": "other.json"}), ERASE), None),
        ('{"n": 5}', (build_typed_tool("f", type=7), ERASE), None),
        ('{"$schema": "a"}', (build_tool("f", "$schema", additionalProperties=False), ERASE), "f"),
        (
            '{"$schema": []}',
            (build_tool("f", properties={"$schema": {"type": "string"}}), ERASE),
            None,
        ),
    ],
)
def test_inference_requires_one_valid_candidate(arguments, tools, name, caplog):
    expected = f"functions.{name}:0" if name else "content"
    assert parse_output(f"[C]1c9f[A]{arguments}[/C]", tools=tools) == [(expected, arguments)]
    assert ("does not match exactly one declared tool" in caplog.text) == (name is None)


def test_inference_uses_coerced_arguments():
    tools = (build_typed_tool("f", enum=[1]), build_typed_tool("g", enum=[2]))
    assert parse_output(r'[C]1c[A]"{\"n\": \"2\"}"[/C]', tools=tools) == [
        ("functions.g:0", '{"n": 2}')
    ]


def test_opaque_id_selects_named_tool():
    assert parse_output("[C]1c[A][1][/C]", named_tool="write") == [("functions.write:0", "[1]")]


@pytest.mark.parametrize(
    ("previous", "generated", "expected"),
    [
        ("", "read:0 read:0 read:0", "read:0 read:1 read:2"),
        ("", "read:1 read:1 read:2", "read:1 read:2 read:3"),
        ("", "read:0 write:0", "read:0 write:0"),
        ("read:0", "read:0 read:1", "read:1 read:2"),
        ("read:2 write:3", "read:2 read:0", "read:4 read:0"),
        ("read:1", "?", "read:2"),
    ],
)
def test_ids_are_unique_in_conversation(previous, generated, expected):
    def expand_ids(text):
        return tuple(
            "read" if call_id == "?" else f"functions.{call_id}" for call_id in text.split()
        )

    output = "".join(f"[C]{call_id}[A]{{}}[/C]" for call_id in expand_ids(generated))
    assert tuple(
        call_id for call_id, _ in parse_output(output, previous_call_ids=expand_ids(previous))
    ) == expand_ids(expected)
