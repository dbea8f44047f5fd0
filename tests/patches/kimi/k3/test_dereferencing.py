"""Test the schemas that vLLM's K3 grammar receives."""

import copy
import json
import random

import pytest
from jsonschema import Draft202012Validator

from kpatch.patches.kimi.runtime.grammar.dereferencing import (
    ALTERNATIVES_KEY,
    dereference_parameters,
)

from .reference_cases import (
    REFERENCE_CASES,
    build_doubling_definitions,
    build_object,
    build_parameters,
    build_reference,
)


def convert_argument(parameters):
    return dereference_parameters(parameters, lambda _: None)["properties"]["place"]


def is_valid(argument, value):
    alternatives = argument.get(ALTERNATIVES_KEY, [argument])
    return any(Draft202012Validator(schema).is_valid(value) for schema in alternatives)


@pytest.mark.parametrize("case", REFERENCE_CASES.values(), ids=REFERENCE_CASES)
def test_argument_is_self_contained_and_input_is_unchanged(case):
    original = copy.deepcopy(case.parameters)
    validator = Draft202012Validator(convert_argument(case.parameters))
    assert validator.is_valid(case.expected)
    assert not validator.is_valid(None)
    assert case.parameters == original


def test_size_is_linear_in_depth():
    definitions = build_doubling_definitions(2000)
    parameters = build_parameters(build_reference("Level0"), **definitions)
    assert len(json.dumps(convert_argument(parameters))) < len(json.dumps(parameters))


def test_keywords_in_names_and_values_are_data():
    schema = build_object(**{"$ref": {"const": {"$ref": "#"}}, "title": {"type": "string"}})
    assert convert_argument(build_parameters(build_reference("A"), A=schema)) == schema


def test_draft_7_ignores_siblings():
    parameters = build_parameters({**build_reference("A"), "maximum": 1}, A={"type": "integer"})
    parameters["$schema"] = "http://json-schema.org/draft-07/schema#"
    assert convert_argument(parameters) == {"type": "integer"}


@pytest.mark.parametrize(
    "keywords",
    [{"additionalProperties": True}, {"patternProperties": {"^a": {}}}, {"required": ["other"]}],
)
def test_union_is_not_split_if_root_allows_other_keys(keywords):
    parameters = build_parameters({"type": ["boolean", "null"]})
    assert convert_argument(parameters)[ALTERNATIVES_KEY]
    assert convert_argument(parameters | keywords) == {}


def test_cyclic_union_is_unconstrained():
    cycle = {"anyOf": [build_reference("A"), {"type": "null"}]}
    assert convert_argument(build_parameters(build_reference("A"), A=cycle)) == {}


def generate_schema(rng, names, depth):
    """Return a schema that refers only to `names`, with keywords that can be intersected."""
    options = {
        "type": lambda: rng.choice(["object", "array", "integer", "number", ["integer", "array"]]),
        "minimum": lambda: rng.randrange(3),
        "maximum": lambda: rng.randrange(1, 4),
        "required": lambda: [rng.choice("ab")],
        "maxItems": lambda: rng.randrange(3),
    }
    if rng.random() < 0.3:
        options["enum"] = lambda: [generate_value(rng, 1) for _ in range(4)]
    if names:
        options["$ref"] = lambda: f"#/$defs/{rng.choice(names)}"
    if depth:
        options["items"] = lambda: generate_schema(rng, names, depth - 1)
        options["anyOf"] = lambda: [generate_schema(rng, names, depth - 1) for _ in range(2)]
        options["allOf"] = lambda: [generate_schema(rng, names, depth - 1)]
        options["properties"] = lambda: {rng.choice("ab"): generate_schema(rng, names, depth - 1)}
    return {key: generate() for key, generate in options.items() if rng.random() < 0.35}


def generate_value(rng, depth):
    children = [generate_value(rng, depth - 1) for _ in range(rng.randrange(3) if depth else 0)]
    return rng.choice([rng.randrange(4), 1.5, children, dict(zip("ab", children, strict=False))])


def test_valid_values_stay_valid():
    rng, valid_count = random.Random(0), 0
    for _ in range(400):
        definitions = {
            name: generate_schema(rng, "ABC"[:index], 2) for index, name in enumerate("ABC")
        }
        parameters = build_parameters(generate_schema(rng, "ABC", 2), **definitions)
        converted = convert_argument(parameters)
        for value in (generate_value(rng, 2) for _ in range(10)):
            if Draft202012Validator(parameters).is_valid({"place": value}):
                valid_count += 1
                assert is_valid(converted, value), (parameters, value)
    assert valid_count > 500
