"""Test `kpatch replay` on the newest release."""

import json
import subprocess

import pytest

from kpatch.patches.kimi.checks.harness import k3_builders
from kpatch.testing import fetch_release
from tests.harness.serving import expand_markers
from tests.kpatch.helpers import run_cli
from tests.support import RELEASES, REPOSITORY, copy_release, get_warm_python, run_kpatch

NEWEST_RELEASE = RELEASES[-1]
EXAMPLE_FILE = REPOSITORY / "examples/replies.jsonl"
CALL = {"id": "functions.get_weather:0", "name": "get_weather", "arguments": '{"city": "Oslo"}'}


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    root = copy_release(NEWEST_RELEASE, tmp_path_factory.mktemp("stock"))
    return ["--path", root, "--python", get_warm_python(NEWEST_RELEASE)]


def test_compares_with_stock_without_modifying_install(options, tmp_path):
    """The first example response that differs from stock is also the README's example."""
    quoted = expand_markers("Hm.</think>Write [C] first.")
    call_output = expand_markers('Hm.</think>[S][C]functions.run:0[A]{"input": "ls"}[/C][/S]')
    custom_tools = [{"type": "custom", "name": "run"}]
    extra_lines = [
        {"output": quoted, "literal": [quoted.index("<|tool")], "tools": ["bash"]},
        {"output": "Hello.", "api": "messages", "stream": False},
        {"output": "Let me", "finish_reason": "length", "api": "responses"},
        {"output": "Hi", "tools": ["a"], "tool_choice": "sometimes"},
        {"output": "Hm.</think>Hi", "reasoning_parser": None},
        {"output": call_output, "api": "messages", "tools": ["other"]},
        {"output": call_output, "api": "responses", "tools": custom_tools},
        {"output": call_output, "api": "responses", "tools": custom_tools, "stream": False},
    ]
    text = (
        EXAMPLE_FILE.read_text() + "\n" + "".join(json.dumps(line) + "\n" for line in extra_lines)
    )
    (file := tmp_path / "saved.jsonl").write_text(text, "utf-8-sig", newline="\r\n")
    process = run_kpatch("replay", file, "--json", *options)
    assert process.returncode == 0, process.stderr
    *replies, undeclared, streamed_custom, custom = json.loads(process.stdout)["replies"]
    valid, dropped_call, coerced, literal, plain, truncated, rejected, unparsed = replies

    assert undeclared["patched"]["tool_calls"][0]["id"] == "functions_run_0"
    assert (undeclared["invalid_calls"], valid["invalid_calls"]) == (["unknown-tool"], [])
    for reply in (streamed_custom, custom):
        assert reply["patched"]["tool_calls"] == [
            {"id": "functions.run:0", "name": "run", "arguments": "ls", "type": "custom"}
        ]

    assert (valid["differs"], valid["repairs"]) == (False, [])
    assert (dropped_call["stock"]["tool_calls"], dropped_call["stock"]["finish_reason"]) == (
        [],
        "stop",
    )
    assert (dropped_call["patched"]["tool_calls"], dropped_call["repairs"]) == ([CALL], ["id"])
    assert (coerced["patched"]["tool_calls"][0]["arguments"], coerced["differs"]) == (
        '{"days": 3}',
        True,
    )
    readme = (REPOSITORY / "README.md").read_text()
    assert json.loads(EXAMPLE_FILE.read_text().splitlines()[1])["output"] in readme.replace(
        "\n<|", "<|"
    )
    assert literal["patched"]["content"] == expand_markers("Write [C] first.")
    assert (plain["line"], plain["patched"]["content"]) == (6, "Hello.")
    assert (truncated["stock"]["content"], truncated["patched"]["content"]) == (None, "Let me")
    assert "HTTP 400" in rejected["patched"]["error"]
    assert unparsed["patched"]["content"] == "Hm.</think>Hi"
    diff_command = ["diff", "-rq", options[1], fetch_release(NEWEST_RELEASE)]
    assert subprocess.run(diff_command).returncode == 0


@pytest.mark.reference
def test_real_tokenizer_uses_matching_token_ids(options, kimi_model, tmp_path):
    """These lines have no `literal`, so only token ids distinguish a marker from literal text."""
    reasoning_ids, think_end_id, turn_end_id = [39, 76, 13], 163607, 163586
    # Kimi's token ids 0-93 are the characters "!" to "~".
    literal_ids = [ord(character) - ord("!") for character in "Hm.</think>Hi"]
    k3_content = (
        k3_builders.format_close_tag("think") + k3_builders.format_open_tag("response") + "Hi"
    )
    lines = [
        {"output": "Hm.</think>Hi", "token_ids": [*literal_ids, turn_end_id]},
        {"output": "Hm.</think>Hi", "token_ids": literal_ids, "finish_reason": "length"},
        {"output": "Hm.</think>Hi"},
        {
            "output": "Hm.</think>Edited",
            "token_ids": [*reasoning_ids, think_end_id, 39, turn_end_id],
        },
        {"output": "Hm.</think>Foreign", "token_ids": [999_999]},
        {
            "output": f"Hm.{k3_content}",
            "token_ids": [*reasoning_ids, think_end_id, 39, turn_end_id],
        },
    ]
    text = "".join(json.dumps(line) + "\n" for line in lines) + EXAMPLE_FILE.read_text()
    (file := tmp_path / "saved.jsonl").write_text(text)
    process = run_kpatch("replay", file, "--json", "--model", kimi_model, *options)
    assert process.returncode == 0, process.stderr
    *responses, _, dropped_call, _ = json.loads(process.stdout)["replies"]

    patched = [response["patched"] for response in responses]
    assert [result.get("reasoning") for result in patched] == ["Hm.</think>Hi"] * 2 + ["Hm."] * 4
    assert [result["content"] for result in patched[2:]] == ["Hi", "Edited", "Foreign", "Hi"]
    assert (dropped_call["stock"]["tool_calls"], dropped_call["patched"]["tool_calls"]) == (
        [],
        [CALL],
    )


@pytest.mark.parametrize(
    ("content", "expected_text"),
    [
        (b'{"output": "a"}\n\n{"output": "b', "line 3 is not JSON"),
        (b"[]", "line 1: expected a JSON object, got a list"),
        (b'{"tools": []}', "line 1: the key `output` is missing"),
        (b'{"output": "a", "tools": [{}]}', "`tools` must be"),
        (b'{"output": "a", "api": ["chat"]}', "`api` must be one of"),
        (b'{"output": "\\ud83d"}', "line 1"),
        (b"[" * 100_000, "line 1"),
        ('{"output": "a"}'.encode("utf-16"), "line 1 is not UTF-8"),
        (b"\n", "contains no response"),
    ],
    ids=range(9),
)
def test_rejects_invalid_line(options, tmp_path, content, expected_text):
    (tmp_path / "file").write_bytes(content)
    assert expected_text in run_cli("replay", tmp_path / "file", *options, expect=2).stderr


@pytest.mark.parametrize(
    ("arguments", "expected_text"),
    [
        (["nowhere.jsonl"], "No such file"),
        ([EXAMPLE_FILE, "--id=other"], "Only repaired responses"),
        ([EXAMPLE_FILE, "--model=nowhere"], "tokenizer_config.json"),
    ],
)
def test_rejects_invalid_arguments(options, arguments, expected_text):
    assert expected_text in run_cli("replay", *arguments, *options, expect=2).stderr
