"""Tests for normalizing tool schemas for Moonshot's TypeScript encoder."""

import copy
import json
import random
import runpy

import pytest

from kpatch.patches.kimi.runtime.prompt.typescript import normalize_tool

STRING_SCHEMA = {"type": "string"}


def make_tool(schema):
    return {
        "type": "function",
        "function": {"name": "f", "description": "F.", "parameters": schema},
    }


def make_object_schema(**properties):
    return {"type": "object", "properties": properties}


def test_supported_schema_is_unchanged():
    schema = make_object_schema(
        a={"type": ["string", "null"]},
        b={"type": "array", "items": {"$ref": "#/$defs/B"}},
        c={"anyOf": [STRING_SCHEMA, {"type": "null"}], "description": "C."},
        oneOf={"const": "has no type, so the encoder falls back to JSON"},
    )
    assert normalize_tool(make_tool(schema)) == make_tool(schema)


def test_normalizes_typed_const_and_nullable_object():
    route = {
        **make_object_schema(kind={**STRING_SCHEMA, "const": "sea"}),
        "type": ["object", "null"],
    }
    tool = make_tool(make_object_schema(route=route))
    original_tool = copy.deepcopy(tool)
    normalized = {
        "anyOf": [
            make_object_schema(kind={**STRING_SCHEMA, "const": "sea", "enum": ["sea"]}),
            {"type": "null"},
        ]
    }
    assert normalize_tool(tool) == make_tool(make_object_schema(route=normalized))
    assert tool == original_tool


@pytest.mark.parametrize(
    "schema",
    [
        {"oneOf": [make_object_schema(a=STRING_SCHEMA), make_object_schema(b=STRING_SCHEMA)]},
        make_object_schema(a={"type": "object", "allOf": [make_object_schema(b=STRING_SCHEMA)]}),
        {
            **make_object_schema(a={"type": "array", "items": {"$ref": "#/$defs/think"}}),
            "$defs": {"think": {}},
        },
    ],
)
def test_unsupported_schema_moves_to_description(schema):
    function = normalize_tool(make_tool(schema))["function"]
    assert function["description"].startswith("F.\n")
    assert json.loads(function["description"].partition("Schema: ")[2]) == schema


@pytest.mark.parametrize(
    "wrap",
    [
        lambda subschema: {"type": ["object", "array"], "properties": {"a": subschema}},
        lambda subschema: {"type": ["object", "array", "string"], "items": subschema},
        lambda subschema: {
            "type": ["object", "object"],
            "additionalProperties": make_object_schema(a=subschema),
        },
        lambda subschema: {"type": ["object", "array"], "items": {}, "$defs": {"a": subschema}},
        lambda subschema: {"anyOf": [subschema, {"type": "null"}]},
    ],
)
def test_nesting_does_not_duplicate_subschema(wrap):
    schema = {**STRING_SCHEMA, "description": "innermost"}
    for _ in range(12):
        schema = wrap(schema)
    assert json.dumps(normalize_tool(make_tool(make_object_schema(a=schema)))).count(
        "innermost"
    ) in (1, 2)


def generate_schema(rng, generate_name, depth, root=False):
    def generate_subschema():
        return generate_schema(rng, generate_name, depth - 1)

    def generate_object():
        return make_object_schema(
            **{generate_name(): generate_subschema() for _ in range(rng.randint(1, 2))}
        )

    objects = [
        generate_object,
        lambda: {**generate_object(), "type": ["object", "null"]},
        lambda: {**generate_object(), "required": [generate_name()]},
        lambda: {**generate_object(), "additionalProperties": generate_subschema()},
        lambda: {**generate_object(), "patternProperties": {generate_name(): generate_subschema()}},
        lambda: {**generate_object(), "if": {}, "then": generate_object()},
        lambda: {**generate_object(), rng.choice(["oneOf", "allOf", "anyOf"]): [generate_object()]},
        lambda: {rng.choice(["oneOf", "allOf", "anyOf"]): [generate_object(), generate_object()]},
    ]
    arrays = [
        lambda: {"type": rng.choice(["array", ["array", "null"]]), "items": generate_subschema()},
        lambda: {"type": "array", "prefixItems": [generate_subschema()]},
        lambda: {
            **generate_object(),
            "type": ["object", "array", "string"],
            "items": generate_subschema(),
        },
    ]
    leaves = [
        lambda: {"type": rng.choice(["string", ["string", "null"]]), "const": generate_name()},
        lambda: {**STRING_SCHEMA, "enum": [generate_name(), generate_name()]},
        lambda: {"anyOf": [{**STRING_SCHEMA, "description": generate_name()}, {"type": "null"}]},
    ]
    if root:
        objects.append(lambda: {**generate_object(), "description": generate_name()})
    return rng.choice(objects if root else leaves + (objects + arrays if depth > 0 else []))()


@pytest.mark.reference
def test_reference_encoder_renders_all_names_or_raises(kimi_model):
    module = runpy.run_path(str(kimi_model / "tool_declaration_ts.py"))
    encode, encoded_count = module["encode_tools_to_typescript_style"], 0
    for seed in range(2000):
        names = []

        def generate_name(names=names):
            names.append(f"n{len(names)}_")
            return names[-1]

        normalized = normalize_tool(
            make_tool(generate_schema(random.Random(seed), generate_name, seed % 3, root=True))
        )
        try:
            text, encoded_count = encode([normalized]), encoded_count + 1
        except ValueError:
            text = json.dumps(normalized)
        assert [name for name in names if name not in text] == [], seed
    assert encoded_count > 1500
