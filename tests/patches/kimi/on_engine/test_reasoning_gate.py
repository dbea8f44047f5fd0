"""Test at which tokens a structured-output grammar starts and stops to apply."""

import pytest

from tests.patches.kimi.on_engine.builders import CITY, FORMAT, PARIS, send_all_variants

pytestmark = pytest.mark.long

NO_PREFILL = {"chat_template_kwargs": {"prefill": False}}
NO_THINKING = {"chat_template_kwargs": {"thinking": False}}


@pytest.mark.parametrize(
    ("output", "options", "reasoning"),
    [
        pytest.param(f"Let me see.</think>{PARIS}", {}, "Let me see.", id="mid-step"),
        pytest.param(f"Hm.</think>Sure!\0{PARIS}\0 Bye", {}, "Hm.", id="extra-text"),
        pytest.param(f"Hm.</think>No\0{PARIS}", {"include_reasoning": False}, None, id="hidden"),
        pytest.param(f"Hm.[S] more</think>{PARIS}", {}, "Hm. more", id="no-call"),
        pytest.param(f"Hm.<|im_end|> more</think>{PARIS}", {}, "Hm. more", id="no-early-end"),
        pytest.param('Hm.</think>{"city": "Par<|im_end|>is"}', {}, "Hm.", id="no-end-in-a-string"),
        pytest.param(f"<think>Hm\0{PARIS}", NO_THINKING, None, id="thinking-off"),
        pytest.param(
            f"<think>Hm.</think>No\0{PARIS}", NO_PREFILL, "Hm.", id="model-starts-reasoning"
        ),
        pytest.param(f"Sure!\0{PARIS}", NO_PREFILL, None, id="no-reasoning"),
    ],
)
def test_schema_applies_after_reasoning(engine, output, options, reasoning):
    assert send_all_variants(engine, output, response_format=FORMAT, **options) == (
        reasoning,
        PARIS,
        [],
    )


def test_schema_applies_in_responses_api(engine):
    text = {"format": {"type": "json_schema", "name": "answer", "schema": CITY}}
    actual = send_all_variants(engine, f"Hm.</think>No\0{PARIS}", ["responses"], text=text)
    assert actual == ("Hm.", PARIS, [])


@pytest.mark.parametrize(
    ("constraint", "content"), [({"regex": "[0-9]{3}"}, "123"), ({"choice": ["red", "ok"]}, "red")]
)
def test_regex_and_choice_apply_after_reasoning(engine, constraint, content):
    actual = send_all_variants(engine, f"Hm.</think>I\n\0{content}", structured_outputs=constraint)
    assert actual == ("Hm.", content, [])


def test_eos_is_masked_during_reasoning(engine):
    assert send_all_variants(engine, "Hm.", response_format=FORMAT) == ("Hm.", '{"city":""}', [])
