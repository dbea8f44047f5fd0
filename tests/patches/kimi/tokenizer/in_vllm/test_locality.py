"""Only a template whose structure is reviewed can use the history cache."""

from pathlib import Path

import pytest
from vllm._kpatch.kimi.runtime.prompt.history_cache.locality import compute_structure_digest

TEMPLATE = Path(__file__).with_name("split_template.jinja").read_text()
LOOP_TEXT, MACRO_TEXT, HEADER_TEXT = " (old)", "{{ message.tool_call_id }}", "{{ tools | tojson }}"
SECOND_LOOP = "{%- for message in messages[state.start:]"


def has_same_digest(old, new):
    assert old in TEMPLATE
    edited = TEMPLATE.replace(old, new)
    return compute_structure_digest(edited) == compute_structure_digest(TEMPLATE)


@pytest.mark.parametrize("old", [LOOP_TEXT, MACRO_TEXT])
@pytest.mark.parametrize(
    "new",
    [
        "{{ loop.index }}",
        "{{ messages | length }}",
        "{{ messages[0].role }}",
        "{{ state.start }}",
        "{% set state.start = 0 %}",
        "{% set state.start %}1{% endset %}",
        "{{ [1, 2] | random }}",
        "{{ strftime_now('%S') }}",
        "{{ lipsum() }}",
        "{{ cycler(1, 2).next() }}",
        "{% for call in [1] %}{% break %}{% endfor %}",
        "{% macro render_body(message) %}{% endmacro %}",
    ],
)
def test_dependent_message_changes_digest(old, new):
    assert not has_same_digest(old, new)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (HEADER_TEXT, "{{ messages | length }}"),
        (HEADER_TEXT, "{{ messages[-1].role }}"),
        (HEADER_TEXT, "{{ state.start }}"),
        (HEADER_TEXT, "{% set thinking = false %}"),
        (SECOND_LOOP, f"between {SECOND_LOOP}"),
        ("messages[:state.start]", "messages[:state.start] | reverse"),
        ("messages[:state.start]", "messages[:state.start] if message.content"),
        ("not message.tool_calls", "message.tool_calls"),
    ],
)
def test_other_structure_changes_digest(old, new):
    assert not has_same_digest(old, new)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (LOOP_TEXT, "{% set name = message.name or suffix %}{{ name | upper }}"),
        (MACRO_TEXT, "{{ raise_exception('No id') if not message.tool_call_id }}"),
        (HEADER_TEXT, "{{ strftime_now('%Y') }}{{ messages[0].role }}"),
        ("<think>", "{# a comment #}"),
    ],
)
def test_local_edit_keeps_digest(old, new):
    assert has_same_digest(old, new)
