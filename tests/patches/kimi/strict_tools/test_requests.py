"""Test which constraint each request sends to the engine, and the check that `verify` runs."""

import functools
import os
from pathlib import Path

import pytest

from kpatch.patches.kimi.checks.harness.api_conversion import REQUEST_CONVERTERS
from kpatch.patches.kimi.checks.harness.builders import APIS, build_user_message
from tests.harness.serving import Server
from tests.patches.kimi.on_engine.builders import CITY, FORMAT, NAMED, build_tool, patch_release

# One release per behaviour: no structural tags, structural tags, `auto` as the default of
# --tool-strict-level, and no default.
RELEASES = os.environ.get("KPATCH_STRICT_RELEASES", "0.19.1 0.24.0 0.32.0 0.36.0").split()
SCRIPT = Path(__file__).with_name("in_server.py")
STRICT_ENVIRONMENT = {"KPATCH_STRICT_TOOLS": "1"}
ZONE = {"type": "object", "properties": {"zone": {"type": "string"}}}
ANY = {"type": "object"}
TOOLS = [build_tool("weather", CITY), build_tool("clock", ZONE)]


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(version, marks=pytest.mark.xdist_group(f"strict-{version}"))
        for version in RELEASES
    ],
)
def server(request, tmp_path_factory):
    root = patch_release(request.param, tmp_path_factory.mktemp("strict"), "kimi-strict-tools")
    with Server(request.param, root) as server:
        yield server


def get_engine_constraint(server, api="chat", variables=None, settings=None, raw=None, **request):
    body = REQUEST_CONVERTERS[api](
        {"messages": [build_user_message("Hi")], "tools": TOOLS, **request}
    ) | (raw or {})
    variables = {"KPATCH_STRICT_TOOLS": "", **(variables or {})}
    return server.run_in_server(
        SCRIPT, "get_engine_constraint", settings, api=api, body=body, variables=variables
    )


def build_constraint(is_forced=False, is_single=False, **schemas):
    return {"schemas": schemas, "is_forced": is_forced, "is_single": is_single}


@pytest.mark.parametrize("api", APIS)
def test_forced_call_is_constrained_by_default(server, api):
    assert get_engine_constraint(server, api, tool_choice="required") == build_constraint(
        True, weather=CITY, clock=ZONE
    )
    assert server.run_in_server(SCRIPT, "is_tag_valid_for_xgrammar")
    assert get_engine_constraint(server, api, tool_choice=NAMED) == build_constraint(
        True, True, weather=CITY
    )


@pytest.mark.parametrize("api", APIS)
def test_strict_tool_constrains_its_arguments_and_all_names(server, api):
    tools = REQUEST_CONVERTERS[api]({"messages": [], "tools": TOOLS})["tools"]
    first = tools[0]
    strict_fields = (
        {"function": {**first["function"], "strict": True}} if api == "chat" else {"strict": True}
    )
    raw = {"tools": [first | strict_fields, tools[1]]}
    assert get_engine_constraint(server, api, raw=raw) == build_constraint(weather=CITY, clock=ANY)


@pytest.mark.parametrize("api", APIS)
def test_environment_level_constrains_all_tools(server, api):
    assert get_engine_constraint(server, api) is None
    assert get_engine_constraint(server, api, {"KPATCH_STRICT_TOOLS": "0"}) is None
    assert get_engine_constraint(server, api, STRICT_ENVIRONMENT) == build_constraint(
        weather=CITY, clock=ZONE
    )
    assert get_engine_constraint(server, api, STRICT_ENVIRONMENT, tool_choice="none") is None


def test_schema_is_pruned_for_its_level(server):
    days = {"type": "integer", "enum": [1, {"title": 2}]}
    constrained = {"properties": {"maximum": {**days, "maximum": 7}, "title": {"format": "time"}}}
    tools = [build_tool("f", {**constrained, "description": "Days", "default": {}})]
    without_bounds = {"properties": {"maximum": {**days, "type": "number"}, "title": {}}}
    assert get_engine_constraint(
        server, "chat", STRICT_ENVIRONMENT, tools=tools
    ) == build_constraint(f=without_bounds)
    assert get_engine_constraint(
        server, "chat", STRICT_ENVIRONMENT, tools=tools, tool_choice="required"
    ) == build_constraint(True, f=constrained)
    tools[0]["function"]["strict"] = True
    assert get_engine_constraint(
        server, "chat", STRICT_ENVIRONMENT, tools=tools
    ) == build_constraint(f=constrained)


@pytest.mark.parametrize("api", APIS)
def test_rejects_tools_over_limit(server, api):
    deep, deeper = (functools.reduce(lambda s, _: {"items": s}, range(n), {}) for n in (200, 400))
    for tools, message in [
        (
            [build_tool(f"f{index}", ANY) for index in range(4097)],
            "4,097 tools; the limit is 4,096",
        ),
        ([build_tool("f", {**ANY, "const": "x" * 4_000_000})], "more than 4,000,000 characters"),
        ([build_tool("f", {**ANY, **deep})], "more than 200 levels"),
        ([build_tool("f", {**ANY, **deeper})], "more than 200 levels"),
    ]:
        request = {
            "messages": [build_user_message("Hi")],
            "tools": tools,
            "tool_choice": "required",
        }
        status, text = server.run_in_server(
            SCRIPT, "send_request", api=api, body=REQUEST_CONVERTERS[api](request)
        )
        assert (status, message in text) == (400, True), text[:300]


def test_response_format_with_tools(server):
    constrained = {"json or": build_constraint(weather=CITY, clock=ZONE)}
    assert (
        get_engine_constraint(server, "chat", STRICT_ENVIRONMENT, response_format=FORMAT)
        == constrained
    )
    assert get_engine_constraint(server, response_format=FORMAT) == {
        "json or": build_constraint(weather=ANY, clock=ANY)
    }
    assert get_engine_constraint(server, response_format=FORMAT, tool_choice="none") == "json"
    assert get_engine_constraint(server, response_format=FORMAT, tool_choice="required")[
        "is_forced"
    ]
    text = {"format": {"type": "json_schema", "name": "answer", "schema": CITY}}
    assert get_engine_constraint(server, "responses", STRICT_ENVIRONMENT, text=text) == constrained
    assert get_engine_constraint(server, "responses", text=text, tool_choice="required")[
        "is_forced"
    ]
    assert get_engine_constraint(
        server, "responses", STRICT_ENVIRONMENT, text={"format": {"type": "text"}}
    )["schemas"]


def test_responses_allowed_tools_and_builtin_tools(server):
    tools = [{"type": "function", **chat_tool["function"]} for chat_tool in TOOLS] + [
        {"type": "web_search"}
    ]
    assert get_engine_constraint(
        server, "responses", STRICT_ENVIRONMENT, raw={"tools": tools}
    ) == build_constraint(weather=CITY, clock=ZONE)
    allowed = [{"type": "function", "name": "clock"}]
    raw = {"tool_choice": {"type": "allowed_tools", "mode": "required", "tools": allowed}}
    assert get_engine_constraint(server, "responses", raw=raw) == build_constraint(True, clock=ZONE)


def test_vllm_variable_disables_constraints(server):
    assert (
        get_engine_constraint(
            server, "chat", STRICT_ENVIRONMENT | {"VLLM_ENFORCE_STRICT_TOOL_CALLING": "0"}
        )
        is None
    )


def test_check_passes(server):
    assert "each API" in server.call_worker("run_check", module="kimi.checks.strict_tools")


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("tag", "with no grammar"),
        ("environment", "with no grammar"),
        ("schemas", '{"days": "'),
        ("mask", "allowed 'Hm.</think>', expected"),
        ("early end", "allowed 'Hm.<|im_end|>', expected"),
    ],
)
def test_check_detects_injected_fault(server, fault, message):
    assert message in server.run_in_server(SCRIPT, "get_check_error", fault=fault)


@pytest.mark.parametrize("method", ["accept_tokens", "validate_tokens", "fill_bitmask", "rollback"])
def test_grammar_exception_fails_only_its_request(server, method):
    """From 0.32.0 the scheduler fails a request whose tokens are rejected."""
    get_engine_constraint(server, "chat", STRICT_ENVIRONMENT)
    outcome = server.run_in_server(SCRIPT, "get_outcome_after_exception", method=method)
    assert outcome == ("rejected" if server.version >= (0, 32) else "error")


def test_explicit_level_overrides_environment(server):
    levels = {
        "auto": None,
        "function": build_constraint(weather=ANY, clock=ANY),
        "parameter": build_constraint(weather=CITY, clock=ZONE),
    }
    for level, expected in levels.items() if server.version >= (0, 31) else ():
        settings = {"flags": [f"--tool-strict-level={level}"]}
        assert get_engine_constraint(server, "chat", STRICT_ENVIRONMENT, settings) == expected
        assert get_engine_constraint(server, "messages", {}, settings) == expected


def test_other_parsers_keep_vllm_grammars(server):
    hermes = {"tool": "hermes", "reasoning": None, "slow": False}
    assert get_engine_constraint(server, "chat", STRICT_ENVIRONMENT, hermes) is None
    assert get_engine_constraint(
        server, "chat", STRICT_ENVIRONMENT, hermes, tool_choice="required"
    ) in (
        "json",
        "structural tag",
    )
    # With another reasoning parser, the generator of an older release parses a forced call as JSON.
    mixed = get_engine_constraint(server, settings={"reasoning": "deepseek_r1"}, tool_choice=NAMED)
    assert mixed == (
        "json" if server.version < (0, 24) else build_constraint(True, True, weather=CITY)
    )
