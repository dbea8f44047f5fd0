"""Test which tool calls are invalid, and how a server reports them."""

import json

import pytest

from kpatch.patches.kimi.runtime.parsing import validation
from kpatch.patches.kimi.runtime.parsing.call_validation import validate_calls
from tests.harness.serving import APIS, build_request_body
from tests.patches.kimi.incidents.test_repairs import SCRIPT

SCHEMA = {
    "type": "object",
    "properties": {
        "days": {"type": "integer", "maximum": 99},
        "limit": {"anyOf": [{"type": "integer"}, {"type": "null"}]},
    },
    "required": ["days"],
}
TOOLS = [{"type": "function", "function": {"name": "plan", "parameters": SCHEMA}}]


@pytest.mark.parametrize(
    ("name", "arguments", "result"),
    [
        ("plan", '{"days": 10, "limit": null}', "valid"),
        ("other", "{}", "unknown-tool"),
        ("plan", '{"days": 10,}', "invalid-json"),
        ("plan", '{"days": NaN}', "invalid-json"),
        ("plan", "{}", "missing-key"),
        ("plan", '{"days": "ten"}', "wrong-type"),
        ("plan", '{"days": 1, "limit": "ten"}', "wrong-type"),
        ("plan", "[]", "wrong-type"),
        ("plan", '{"days": 100}', "schema"),
    ],
)
def test_validation_result(name, arguments, result):
    assert validate_calls([(name, arguments)], {"plan": SCHEMA}, False) == [result]


def test_only_incomplete_last_call_is_excused_by_truncation():
    assert validate_calls([("plan", "{"), ("plan", "{")], {"plan": SCHEMA}, True) == [
        "invalid-json"
    ]
    assert validate_calls([("plan", "{}")], {"plan": SCHEMA}, True) == ["missing-key"]


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"type": "text"}, "a"),
        ({"$ref": "#/missing"}, "a"),
        ({"$ref": "#/properties/key"}, "a"),
        ({"pattern": "^(a|a)+$"}, "a" * 80 + "b"),
        ({"uniqueItems": True}, [{"key": index} for index in range(20_000)]),
    ],
    ids=range(5),
)
def test_undecided_call_has_no_result(schema, value, monkeypatch):
    monkeypatch.setattr(validation, "_TIMEOUT_SECONDS", 0.05)
    calls = [("plan", json.dumps({"key": value})), ("other", "{}")]
    schemas = {"plan": {"properties": {"key": schema}}}
    assert validate_calls(calls, schemas, False) == ["unknown-tool"]


@pytest.mark.parametrize("step", [None, 2])
@pytest.mark.parametrize("api", APIS)
def test_server_reports_invalid_calls(server, api, step, tmp_path):
    calls = [
        ("plan", '{"days": 3}'),
        ("secret", "{}"),
        ("plan", '{"days": "ten"}'),
        ("plan", '{"days": "two"}'),
        ("plan", "{}"),
        ("plan", '{"days": secret}'),
    ]
    text = "".join(
        f"[C]functions.{name}:{index}[A]{arguments}[/C]"
        for index, (name, arguments) in enumerate(calls)
    )
    file = tmp_path / "incidents.jsonl"
    request_id, increments, log_messages = server.run_in_server(
        SCRIPT,
        "observe_request",
        api=api,
        body=build_request_body({"tools": TOOLS}),
        output=f"Hm.</think>[S]{text}[/S]",
        step=step,
        file=str(file),
    )
    assert increments == {"unknown-tool": 1, "wrong-type": 2, "missing-key": 1, "invalid-json": 1}
    reasons = ", ".join(sorted(increments))
    assert log_messages == [f'kpatch: invalid call in reply "{request_id}": {reasons}']
    line = json.loads(file.read_text())
    assert (line["id"], line["repairs"], len(line["invalid_calls"])) == (request_id, [], 5)
