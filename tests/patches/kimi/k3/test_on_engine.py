"""Test vLLM's K3 grammars on the real engine, with correct and incorrect draft tokens."""

import json
import random

import pytest

from kpatch.patches.kimi.checks.harness.api_conversion import THINKING_OFF
from kpatch.patches.kimi.checks.harness.builders import APIS
from kpatch.patches.kimi.checks.harness.k3_builders import (
    EOS,
    escape_control_tokens,
    format_call,
    format_close_tag,
    format_open_tag,
    format_turn,
)
from tests.harness.real_engine import RealEngine
from tests.patches.kimi.conftest import create_patched_install
from tests.patches.kimi.on_engine.builders import (
    CITY,
    FORMAT,
    NAMED,
    PARIS,
    build_json_format,
    build_tool,
    map_concurrently,
    send_all_variants,
)
from tests.patches.kimi.on_engine.conftest import RELEASES
from tests.support import run_kpatch

from .reference_cases import REFERENCE_CASES, build_object, build_parameters
from .union_cases import NULL, UNION_CASES

pytestmark = [pytest.mark.long, pytest.mark.xdist_group("engine-k3")]

TOOLS, STRICT_TOOLS = [build_tool("weather", CITY)], [build_tool("weather", CITY, strict=True)]
CALL_OUTPUT = format_turn("Hm.", "", format_call("weather", city="Paris"))
EXPECTED_CALL = ("Hm.", None, [("weather", {"city": "Paris"})])
REASONING_OUTPUT = "Hm." + format_close_tag("think")
THINK_END, RESPONSE_END, MESSAGE_END = map(format_close_tag, ("think", "response", "message"))
RESPONSE_START, TOOLS_START = map(format_open_tag, ("response", "tools"))
CALL = format_call("weather", city="Paris")
CALLS = TOOLS_START + CALL + format_close_tag("tools")
EMPTY_RESPONSE = THINK_END + RESPONSE_START + RESPONSE_END
REASONING_ENDS = {
    "think": THINK_END,
    "think-response": THINK_END + RESPONSE_START,
    "response": RESPONSE_START,
    "response-in-other-tokens": "<|open|> resp\0onse<|sep|>",
    "response-end": RESPONSE_END,
    "tools": TOOLS_START,
    "tools-response": TOOLS_START + RESPONSE_START,
    "call": format_open_tag("call", tool="weather", index=1),
    "message-end": MESSAGE_END,
}
CALL_STARTS = {
    "closed": EMPTY_RESPONSE + TOOLS_START,
    "response": RESPONSE_START + RESPONSE_END + TOOLS_START,
    "tools": TOOLS_START,
    "call": "",
}


@pytest.fixture(scope="module", params=[release for release in RELEASES if release >= "0.27"])
def install(request, tmp_path_factory):
    """A release that has K3, and the root of its patched copy."""
    directory = tmp_path_factory.mktemp("engine-k3")
    return request.param, create_patched_install(request.param, directory)


@pytest.fixture(scope="module", params=["fake", pytest.param("real", marks=pytest.mark.reference)])
def engine(request, install, reference):
    """A K3 server with the fake tokenizer, or with Moonshot's."""
    options = {"drafts": 4, "k3": True, "env": {"KPATCH_STRICT_TOOLS": "1"}}
    if request.param == "real":
        options["tokenizer"] = reference("kimi-k3", "encoding_k3.py", "tiktoken.model")
    flags = ["--async-scheduling", *(["--enable-scale-out"] if install[0] >= "0.30" else [])]
    with RealEngine(*install, *flags, **options) as engine:
        yield engine


def build_format_fields(schema):
    """Return the request fields for the response format `schema`, by API."""
    json_format = {"type": "json_schema", "schema": schema}
    return {
        "chat": {"response_format": build_json_format(schema)},
        "responses": {"text": {"format": {**json_format, "name": "answer"}}},
        "messages": {"output_config": {"format": json_format}},
    }


def send_to_all_apis(engine, output, *, schema=None, tools=(), is_thinking=True, **request):
    """Send the request to each API, with `schema` as its response format."""
    api_fields = {api: {} if is_thinking else dict(THINKING_OFF[api]) for api in APIS}
    if schema:
        for api, fields in build_format_fields(schema).items():
            api_fields[api] |= fields
    if tools:
        request["tools"] = tools
        functions = [dict(tool["function"]) for tool in tools]
        api_fields["messages"]["tools"] = [
            {"input_schema": function.pop("parameters"), **function} for function in functions
        ]
    return send_all_variants(engine, output, APIS, api_fields=api_fields, **request)


def format_raw_call(key, type_name, text):
    """Return a turn's `tools` element with one argument. Its parts may contain NULs."""
    argument = f'<|open|>argument key="{key}" type="{type_name}"<|sep|>{text}'
    call = format_open_tag("call", tool="weather", index=1) + argument
    return TOOLS_START + call + "".join(map(format_close_tag, ("argument", "call", "tools")))


@pytest.mark.parametrize("tool_choice", ["required", NAMED])
def test_forced_call_masks_end_of_turn(engine, tool_choice):
    output = CALL_OUTPUT.replace(
        format_open_tag("tools"), "<|end_of_msg|>" + format_open_tag("tools")
    )
    assert (
        send_all_variants(engine, output, APIS, tools=TOOLS, tool_choice=tool_choice)
        == EXPECTED_CALL
    )


def test_strict_tool_allows_only_schema_keys(engine):
    output = CALL_OUTPUT.replace('key="city"', 'key="\0Q\0city"')
    assert send_all_variants(engine, output, tools=STRICT_TOOLS) == EXPECTED_CALL
    assert send_all_variants(engine, format_turn("Hm.", "No."), tools=STRICT_TOOLS) == (
        "Hm.",
        "No.",
        [],
    )


def test_grammar_forced_tags_in_ordinary_tokens_are_parsed(engine):
    output = REASONING_OUTPUT + escape_control_tokens(CALL_OUTPUT.removeprefix(REASONING_OUTPUT))
    assert send_all_variants(engine, output, tools=TOOLS, tool_choice="required") == EXPECTED_CALL


def test_strict_tools_variable_has_no_effect(engine):
    output = format_turn("Hm.", "", format_call("other", town=1))
    assert send_all_variants(engine, output, tools=TOOLS) == ("Hm.", None, [("other", {"town": 1})])


def test_system_message_tool_can_be_forced(engine):
    messages = [{"role": "system", "content": "", "tools": TOOLS}]
    assert (
        send_all_variants(engine, CALL_OUTPUT, messages=messages, tool_choice="required")
        == EXPECTED_CALL
    )


@pytest.mark.parametrize(
    "content",
    [PARIS, json.dumps({"city": format_close_tag("response") + format_open_tag("tools")})],
)
def test_response_format_applies_after_reasoning(engine, content):
    assert send_all_variants(
        engine, f"{REASONING_OUTPUT}No\0{content}", response_format=FORMAT
    ) == (
        "Hm.",
        content,
        [],
    )


def test_response_format_applies_with_thinking_disabled(engine):
    actual = send_all_variants(
        engine, f"No\0{PARIS}", response_format=FORMAT, reasoning_effort="none"
    )
    assert actual == (None, PARIS, [])


@pytest.mark.parametrize(
    ("output", "expected"),
    [(CALL_OUTPUT, EXPECTED_CALL), (REASONING_OUTPUT + PARIS, ("Hm.", PARIS, []))],
    ids=["call", "json"],
)
def test_response_format_with_strict_tools_allows_either(engine, output, expected):
    if engine.version < (0, 31) and not expected[2]:
        output += RESPONSE_END  # vLLM uses only the tool grammar, which requires this tag
    assert send_all_variants(engine, output, tools=STRICT_TOOLS, response_format=FORMAT) == expected


@pytest.mark.parametrize("tags", CALL_STARTS.values(), ids=CALL_STARTS)
def test_response_format_allows_unconstrained_call(engine, tags):
    call = format_call("weather", town=[1], city=None)
    output = f"Hm.{tags}{call}{format_close_tag('tools')}{MESSAGE_END}"
    expected = ("Hm.", None, [("weather", {"town": [1], "city": None})])
    if engine.version < (0, 31):  # only the format applies
        output, expected = f"Hm.{tags or REASONING_ENDS['call']}{PARIS}", ("Hm.", PARIS, [])
    assert send_to_all_apis(engine, output, schema=CITY, tools=TOOLS) == expected


@pytest.mark.parametrize("is_thinking", [True, False])
@pytest.mark.parametrize("tools", [TOOLS, STRICT_TOOLS], ids=["non-strict", "strict"])
@pytest.mark.parametrize("text", ["Sure:", "\n"], ids=["text", "whitespace"])
def test_text_before_formatted_answer_forces_no_call(engine, text, tools, is_thinking):
    prefix = f"Hm.{THINK_END}{RESPONSE_START}" if is_thinking else ""
    output = f"{prefix}{text}\0{PARIS}{RESPONSE_END}{MESSAGE_END}"
    _, content, calls = send_to_all_apis(
        engine, output, schema=CITY, tools=tools, is_thinking=is_thinking
    )
    ignores_format = engine.version < (0, 31) and tools is STRICT_TOOLS
    assert (content.strip(), calls) == ((text * ignores_format + PARIS).strip(), [])


def test_response_format_allows_call_after_whitespace(engine):
    tools = TOOLS if engine.version >= (0, 31) else STRICT_TOOLS
    output = f"\n{RESPONSE_END}{CALLS}{MESSAGE_END}"
    actual = send_to_all_apis(engine, output, schema=CITY, tools=tools, is_thinking=False)
    assert actual[2] == EXPECTED_CALL[2]


def test_response_format_allows_no_call_with_tool_choice_none(engine):
    output = f"Hm.{TOOLS_START}{PARIS}"
    actual = send_to_all_apis(engine, output, schema=CITY, tools=TOOLS, tool_choice="none")
    assert actual == ("Hm.", PARIS, [])


def test_choice_applies_beside_tools(engine):
    output = f"Hm.{THINK_END}{RESPONSE_START} \0r\0e\0d\0!"
    actual = send_all_variants(engine, output, tools=TOOLS, structured_outputs={"choice": ["red"]})
    assert actual == ("Hm.", "red", [])


@pytest.mark.parametrize("tags", REASONING_ENDS.values(), ids=REASONING_ENDS)
def test_response_format_applies_wherever_reasoning_ends(engine, tags):
    output = f"Hm.{tags}Sure:\0{PARIS}{RESPONSE_END}{MESSAGE_END}"
    assert send_to_all_apis(engine, output, schema=CITY) == ("Hm.", PARIS, [])


@pytest.mark.parametrize("tag_name", ["tools", "call"])
def test_formatted_answer_is_not_counted_as_reasoning(engine, tag_name):
    def count_reasoning_tokens(api, tags):
        api_fields = {api: build_format_fields(CITY)[api]}
        with engine.start_request(f"Hm.{tags}{PARIS}", api=api, api_fields=api_fields) as response:
            usage = json.load(response)["usage"]
        details = usage["completion_tokens_details" if api == "chat" else "output_tokens_details"]
        return details["reasoning_tokens"]

    # In older releases, chat's usage has no reasoning count.
    for api in ("chat", "responses") if engine.version >= (0, 31) else ("responses",):
        expected_count = count_reasoning_tokens(api, THINK_END)
        assert count_reasoning_tokens(api, REASONING_ENDS[tag_name]) == expected_count > 0


@pytest.mark.parametrize("tag_name", ["tools", "call"])
def test_stop_string_matches_in_formatted_answer(engine, tag_name):
    output = f"Paris.{REASONING_ENDS[tag_name]}{PARIS}"
    actual = send_to_all_apis(engine, output, schema=CITY, stop=["Paris"])
    assert actual == ("Paris.", '{"city": "', [])


@pytest.mark.parametrize("token_count", range(5))
def test_response_format_applies_at_each_draft_position(engine, token_count):
    reasoning = "Hm." + "\0!" * token_count
    actual = send_all_variants(
        engine, f"{reasoning}{RESPONSE_START}Sure:\0{PARIS}", response_format=FORMAT
    )
    assert actual == (reasoning.replace("\0", ""), PARIS, [])


@pytest.mark.parametrize("tags", [THINK_END + RESPONSE_START, RESPONSE_START])
@pytest.mark.parametrize("constraint", [{"regex": ".{3}"}, {"choice": ["red", "ok"]}])
def test_tags_are_not_part_of_a_regex_or_choice(engine, tags, constraint):
    actual = send_all_variants(engine, f"Hm.{tags}r\0e\0d\0!", structured_outputs=constraint)
    assert actual == ("Hm.", "red", [])


@pytest.mark.parametrize("tags", [THINK_END + RESPONSE_START, RESPONSE_START])
def test_client_structural_tag_receives_response_tag(engine, tags):
    content = {"type": "json_schema", "json_schema": CITY}
    element = {"type": "tag", "begin": RESPONSE_START, "content": content, "end": RESPONSE_END}
    tag = json.dumps({"type": "structural_tag", "format": element})
    output = f"Hm.{tags}Sure:\0{PARIS}{RESPONSE_END}"
    actual = send_all_variants(engine, output, structured_outputs={"structural_tag": tag})
    assert actual == ("Hm.", PARIS, [])


def test_response_format_applies_with_hidden_reasoning(engine):
    output = f"Hm.{THINK_END}Sure:\0{PARIS}"
    actual = send_all_variants(engine, output, response_format=FORMAT, include_reasoning=False)
    assert actual == (None, PARIS, [])


def test_response_format_masks_end_of_turn(engine):
    content = f'{{"city": "Par{EOS}is"}}'
    output = f"Hm.{EOS} more{THINK_END}{EOS}{content}"
    assert send_to_all_apis(engine, output, schema=CITY) == ("Hm. more", PARIS, [])
    actual = send_to_all_apis(engine, EOS + content, schema=CITY, is_thinking=False)
    assert actual == (None, PARIS, [])


@pytest.mark.parametrize(
    "text",
    [escape_control_tokens(THINK_END + RESPONSE_START + CALLS), "<|open|>foo<|sep|> <|close|> b"],
    ids=["ordinary-tokens", "unknown-tag"],
)
@pytest.mark.parametrize("fields", [{"response_format": FORMAT}, {"tools": STRICT_TOOLS}])
def test_tag_text_does_not_end_reasoning(engine, text, fields):
    output = f"a {text} c{THINK_END}{RESPONSE_START}{PARIS}{RESPONSE_END}"
    expected_reasoning = f"a {text} c".replace("\0", "")
    assert send_all_variants(engine, output, **fields) == (expected_reasoning, PARIS, [])


@pytest.mark.parametrize("tool_choice", ["required", NAMED], ids=["required", "named"])
@pytest.mark.parametrize(
    "tags",
    [
        EOS + EMPTY_RESPONSE,
        EOS,
        MESSAGE_END + EOS + RESPONSE_END,
        RESPONSE_START + EOS + RESPONSE_END + EOS,
        TOOLS_START + EOS + EMPTY_RESPONSE,
    ],
    ids=["think", "no-tags", "message-end", "response", "stray-tools"],
)
def test_forced_call_masks_end_of_turn_in_reasoning(engine, tags, tool_choice):
    output = f"Hm.{tags}{CALLS}{MESSAGE_END}"
    assert send_to_all_apis(engine, output, tools=TOOLS, tool_choice=tool_choice) == EXPECTED_CALL


def test_forced_call_masks_end_of_turn_with_thinking_disabled(engine):
    output = EOS + RESPONSE_END + EOS + CALLS
    actual = send_to_all_apis(
        engine, output, tools=TOOLS, tool_choice="required", is_thinking=False
    )
    assert actual == (None, *EXPECTED_CALL[1:])


@pytest.mark.parametrize("tool_choice", ["auto", "required"])
@pytest.mark.parametrize("tags", CALL_STARTS.values(), ids=CALL_STARTS)
def test_tool_grammar_applies_wherever_calls_start(engine, tags, tool_choice):
    call = CALL.replace('tool="', 'tool="\0Q\0').replace('key="', 'key="\0Q\0')
    output = f"Hm.{tags}{call}{format_close_tag('tools')}{MESSAGE_END}"
    actual = send_all_variants(engine, output, tools=STRICT_TOOLS, tool_choice=tool_choice)
    assert actual == EXPECTED_CALL


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        ("Hm.", ("Hm.", None, [])),
        (f"Hm.{MESSAGE_END}", ("Hm.", None, [])),
        (f"No.{RESPONSE_END}{MESSAGE_END}", ("No.", "No.", [])),
        (f"Hm.{TOOLS_START} b{THINK_END}No.{RESPONSE_END}", ("Hm. b", "No.", [])),
    ],
    ids=["end-of-turn", "message-end", "response-end", "stray-tools"],
)
def test_strict_tools_force_no_call(engine, output, expected):
    assert send_all_variants(engine, output, tools=STRICT_TOOLS) == expected


@pytest.mark.parametrize("tags", [THINK_END + RESPONSE_START, RESPONSE_START, None])
def test_tags_around_formatted_answer_force_no_call(engine, tags):
    output = (f"Hm.{tags}" if tags else "") + PARIS + RESPONSE_END + MESSAGE_END
    actual = send_to_all_apis(
        engine, output, schema=CITY, tools=STRICT_TOOLS, is_thinking=bool(tags)
    )
    assert actual == (tags and "Hm.", PARIS, [])


@pytest.mark.parametrize("is_forced", [False, True], ids=["format", "forced-call"])
def test_random_tags_cannot_bypass_grammar(engine, is_forced):
    fragments = [*REASONING_ENDS.values(), EOS, "<|open|>", "<|close|>", "<|sep|>", "a", " "]
    fields = {"response_format": FORMAT}
    ending = f"{THINK_END}{RESPONSE_START}{PARIS}"
    if is_forced:
        fields = {"tools": STRICT_TOOLS, "tool_choice": "required"}
        ending = (EMPTY_RESPONSE + CALLS) * 2

    def send_random_output(seed):
        output = "Hm." + "\0".join(random.Random(seed).choices(fragments, k=4)) + ending
        script_options = {"draft_error_rate": 0.3 * (seed % 2), "seed": seed}
        return output, engine.send_request(output, script_options=script_options, **fields)

    for output, response in map_concurrently(send_random_output, range(60)):
        if is_forced:
            assert {call["name"] for call in response["tool_calls"]} == {"weather"}, output
        else:
            assert (response["content"], response["tool_calls"]) == (PARIS, []), output


def test_loop_after_call_ends_as_repetition(engine):
    detection = {"max_pattern_size": 60, "min_count": 3}
    output = f"Hm.{EMPTY_RESPONSE}{CALLS}" + "!\0" * 30
    with engine.start_request(output, tools=TOOLS, repetition_detection=detection) as response:
        assert json.load(response)["choices"][0]["finish_reason"] == "repetition"


@pytest.mark.parametrize("is_thinking", [True, False])
def test_referenced_argument_is_constrained_in_all_apis(engine, is_thinking):
    case = REFERENCE_CASES["$defs"]
    tools = [build_tool("weather", case.parameters, strict=True)]
    prefix = "Hm." + EMPTY_RESPONSE if is_thinking else RESPONSE_END
    output = prefix + format_raw_call("place", "\0array\0object\0", case.output)
    actual = send_to_all_apis(engine, output, tools=tools, is_thinking=is_thinking)
    assert actual[2] == [("weather", {"place": case.expected})]


@pytest.mark.parametrize("case", REFERENCE_CASES.values(), ids=REFERENCE_CASES)
def test_referenced_argument_is_constrained(engine, case):
    calls = format_raw_call("\0Q\0place", f"\0Q\0{case.type_name}\0", case.output)
    tools = [build_tool("weather", case.parameters, strict=True)]
    actual = send_all_variants(engine, f"Hm.{EMPTY_RESPONSE}{calls}", tools=tools)
    assert actual == ("Hm.", None, [("weather", {"place": case.expected})])


@pytest.mark.parametrize(
    "schema",
    [
        {"$ref": "#/$defs/Missing"},
        {"$ref": "#/$defs/Cycle"},
        {"$ref": "#/$defs/Invalid"},
        {"anyOf": [{"$ref": "#/$defs/Invalid"}, {"type": "string"}]},
        {"anyOf": [{"$ref": "#/$defs/City"}, {}]},
    ],
    ids=["missing", "cycle", "invalid", "invalid-branch", "any-branch"],
)
def test_argument_without_usable_type_stays_unconstrained(engine, schema):
    invalid = build_object(city={"type": "string", "pattern": "("})
    definitions = {"City": CITY, "Cycle": {"$ref": "#/$defs/Cycle"}, "Invalid": invalid}
    tools = [build_tool("weather", build_parameters(schema, **definitions), strict=True)]
    output = f"Hm.{EMPTY_RESPONSE}{format_raw_call('place', 'null', 'null')}"
    assert send_all_variants(engine, output, tools=tools)[2] == [("weather", {"place": None})]


@pytest.mark.parametrize(("parameters", "values"), UNION_CASES.values(), ids=UNION_CASES)
def test_union_argument_is_constrained(engine, parameters, values):
    tools = [build_tool("weather", parameters, strict=True)]
    for type_name, text, expected in values:
        calls = format_raw_call("\0Q\0place", f"\0Q\0{type_name}\0", text)
        actual = send_all_variants(engine, f"Hm.{EMPTY_RESPONSE}{calls}", tools=tools)
        assert actual == ("Hm.", None, [("weather", {"place": expected})])


@pytest.mark.parametrize("is_strict", [True, False])
def test_optional_argument_is_constrained_only_if_strict(engine, is_strict):
    parameters = build_object(place={"anyOf": [CITY, NULL]})
    tools = [build_tool("weather", parameters, strict=is_strict)]
    output = f"Hm.{EMPTY_RESPONSE}" + format_raw_call("place", "object", '{"\0Q\0city": "Paris"}')
    actual = send_to_all_apis(engine, output, tools=tools, tool_choice="required")
    assert actual[2] == [("weather", {"place": {"city" if is_strict else "Qcity": "Paris"}})]


def test_oversized_resolved_schema_is_served_with_warning(engine):
    wide = build_object(**{f"key{index}": {"type": "string"} for index in range(250)})
    arguments = {f"place{index}": {"$ref": "#/$defs/Wide"} for index in range(250)}
    parameters = {**build_object(**arguments), "$defs": {"Wide": wide}}
    output = f"Hm.{THINK_END}No.{RESPONSE_END}"
    response = engine.send_request(output, tools=[build_tool("wide", parameters, strict=True)])
    assert response["content"] == "No."
    assert "'wide' does not constrain the arguments behind `$ref`" in engine.log


def test_prompt_keeps_references(engine):
    tools = [build_tool("weather", REFERENCE_CASES["$defs"].parameters, strict=True)]
    with engine.start_request(
        CALL_OUTPUT, tools=tools, return_token_ids=True, max_tokens=1
    ) as body:
        token_ids = json.load(body)["prompt_token_ids"]
    with engine.open_url("/detokenize", {"model": "kimi", "tokens": token_ids}) as body:
        assert '"#/$defs/City"' in json.load(body)["prompt"]


def test_rendered_request_has_resolved_grammar(engine):
    tools = [build_tool("weather", REFERENCE_CASES["$defs"].parameters, strict=True)]
    request = {"model": "kimi", "messages": [{"role": "user", "content": "Hi"}], "tools": tools}
    with engine.open_url("/v1/chat/completions/render", request) as body:
        tag = json.load(body)["sampling_params"]["structured_outputs"]["structural_tag"]
    assert json.dumps(format_open_tag("argument", key="place", type="object")) in tag


def test_verify_recognizes_k3_server(engine):
    process = run_kpatch("verify", "--url", engine.url, "--json")
    assert process.returncode == 0, process.stdout + process.stderr
    assert "it is for K2" in process.stdout
