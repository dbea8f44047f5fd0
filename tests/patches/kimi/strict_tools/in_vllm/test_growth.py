"""Converting or reading a schema of ten times the size takes about ten times the function calls."""

import cProfile
import functools
import json

import pytest
from masking import wrap_in_object
from vllm._kpatch.kimi.runtime.grammar.tools.schema.values import build_argument_grammar
from vllm._kpatch.kimi.runtime.parsing.schemas import ArgumentsSchema

TEXT = {"type": "string"}


def build_names(size):
    return [f"name{index:04}" for index in range(size)]


def build_nested(size, wrap):
    return functools.reduce(lambda schema, _: wrap(schema), range(size // 5), TEXT)


def build_reference(name):
    return {"$ref": f"#/properties/a/$defs/{name}"}


def build_reference_levels(size, keyword):
    definitions = {
        str(level): {keyword: [build_reference(level + 1), build_reference(level + 1)]}
        for level in range(size // 5)
    }
    return {**build_reference(0), "$defs": {**definitions, str(size // 5): {"const": "x"}}}


def build_with_shared_enum(size, **keywords):
    return {**keywords, "$defs": {"enum": {"enum": build_names(size)}}}


SCHEMA_BUILDERS = {
    "nested type lists": lambda size: build_nested(
        size, lambda schema: {"type": ["object", "array"], "properties": {"a": schema}}
    ),
    "long enum": lambda size: {"enum": build_names(size)},
    "enum of objects": lambda size: {"enum": [{"a": name} for name in build_names(size)]},
    "long required": lambda size: {"required": build_names(size)},
    "anyOf of constants": lambda size: {"anyOf": [{"const": name} for name in build_names(size)]},
    "allOf of two enums": lambda size: {"allOf": [{"enum": build_names(size)} for _ in range(2)]},
    "allOf of objects": lambda size: {
        "allOf": [{"properties": {name: TEXT}} for name in build_names(size)]
    },
    "allOf beside an enum": lambda size: {"enum": build_names(size), "allOf": [TEXT] * size},
    "properties that share an enum": lambda size: build_with_shared_enum(
        size, properties={name: build_reference("enum") for name in build_names(size)}
    ),
    "branches that share an enum": lambda size: build_with_shared_enum(
        size, anyOf=[build_reference("enum")] * size
    ),
    "allOf fan-out": lambda size: build_reference_levels(size, "allOf"),
    "prefixItems fan-out": lambda size: build_reference_levels(size, "prefixItems"),
    "patterns with lengths": lambda size: {
        "properties": {
            name: {**TEXT, "pattern": f"^{name}x*$", "minLength": 10}
            for name in build_names(size // 2)
        }
    },
}


def convert_schema(schema):
    return build_argument_grammar(schema)


def check_value(schema):
    return ArgumentsSchema(schema).get_constraint("a").accepts_value("missing")


def count_calls(function, schema):
    schema = json.loads(json.dumps(wrap_in_object(schema)))  # as in a request, no object is shared
    function(schema)  # fills the caches
    with cProfile.Profile() as profile:
        function(schema)
    return sum(entry.callcount for entry in profile.getstats())


@pytest.mark.parametrize("function", [convert_schema, check_value])
@pytest.mark.parametrize("name", SCHEMA_BUILDERS)
def test_call_count_grows_linearly(name, function):
    small_count, large_count = (count_calls(function, SCHEMA_BUILDERS[name](n)) for n in (20, 200))
    assert large_count < 12 * small_count
