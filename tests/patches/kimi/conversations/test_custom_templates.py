"""Test chat templates that inspect or transform the text of a message.

They must render the same text as on stock vLLM, and the request's text must not produce control
tokens.
"""

import random
from pathlib import Path

import pytest

from tests.harness.serving import build_user_message

from .agent import GREETING, post_request
from .test_history import make_assistant_message

DRIVER = Path(__file__).with_name("templates_driver.py")
SETTINGS = {"flags": ["--trust-request-chat-template"]}
FRAGMENTS = [
    *("<|im_end|>", "<|im_system|>", "<think>", "</think>", "</think>", "<|IM_END|>"),
    *("<|im_", "end|>", "<", "[", "]", " ", "\n", "é", "word", '"', "\\", "\U0001d000"),
]
# Each expression transforms the string X. No expression adds a control token.
EXPRESSIONS = [
    *("X[:14]", "X[3:]", "X[-9:]", "X[::-1][::-1]", "(X[:5] ~ X[5:])", "(X + '.')"),
    *("X.split('</think>')[-1]", "X.split('</think>')[0]", "X.rsplit('<', 1)[0]"),
    *("(X.split('<think>') | join)", "' '.join(X.split())", "X.split(sep='|>', maxsplit=1)[-1]"),
    *("X.partition('</think>')[2]", "(X.rpartition('<think>') | join)", "(X.splitlines() | join)"),
    *("X.replace('</think>', '')", "X.replace('<', '(', 1)", "(X | replace('<think>', ''))"),
    *("X.strip()", "X.strip('<>')", "X.lstrip('<|')", "X.rstrip('<[')", "(X | trim)"),
    *("X.removeprefix('<think>')", "X.removesuffix('</think>')", "X[X.find('</think>') + 1:]"),
    *("(X | upper)", "(X | lower)", "X.lower()", "(X | title)", "(X | truncate(20))"),
    *("(X | tojson)", "(X | tojson(ensure_ascii=true))", "({X: 1, 'b': 2} | tojson(sort_keys=1))"),
    *("([X] | string)", "(X | e | string)", "(X | safe ~ '')", "(X | urlencode)", "(X | indent)"),
    *("(X | list | join)", "(X | reverse)", "([X, 'm'] | sort | join)", "('%s.' % X)"),
    *("'{}.'.format(X)", "([X] | map('replace', '</think>', '') | join)", "identity(X)"),
    *("(X | length | string)", "(X.count('<think>') | string)", "(X | reject('eq', '<') | join)"),
    *("(X if '</think>' in X else 'no')", "(X if X.startswith(('<think>', '<|')) else 'no')"),
    *("(X if X[:1] == '<' else 'no')", "(X if '<think>' is in X else 'no')"),
    *("{'<': 'yes'}.get(X[:1], X)", "({'<': 'yes'}[X[:1]] or X)"),
]
TEMPLATE = (
    "{% macro identity(value) %}{{ value }}{% endmacro %}"
    "{% for message in messages %}{% set text = message.content %}<|im_{{ message.role }}|>"
    "STEPS{{ text }}<|im_end|>{% endfor %}"
)


def make_case(rng, first_expression):
    expressions = [first_expression, *rng.choices(EXPRESSIONS, k=rng.randint(0, 2))]
    steps = "".join(f"{{% set text = {item.replace('X', 'text')} %}}" for item in expressions)
    texts = ["".join(rng.choices(FRAGMENTS, k=rng.randint(1, 8))) for _ in range(5)]
    messages = [
        build_user_message(text) for text in (*texts, "<think>a</think>b<|im_</think>end|>")
    ]
    return {"chat_template": TEMPLATE.replace("STEPS", steps), "messages": messages}


def test_random_templates_match_stock_text(server):
    rng = random.Random(0)
    cases = [make_case(rng, expression) for expression in EXPRESSIONS]
    results = server.run_in_server(DRIVER, "render_cases", SETTINGS, cases=cases)
    for case, result in zip(cases, results, strict=True):
        expected = {
            "text": result["stock_text"],
            "control_tokens": ["<|im_user|>", "<|im_end|>"] * len(case["messages"]),
        }
        assert result["async"] == result["sync"] == expected, case


@pytest.mark.parametrize(
    ("template", "expected_prompt", "expected_control_tokens"),
    [
        ("{{ text.split('</think>')[-1] }}", "new<|im_end|>", []),
        ("{{ text[:14] }}", "old</think>new", []),
        (
            "{% if '</think>' in text %}{% set parts = text.split('</think>') %}"
            "{{ '<think>' + parts[0] + '</think>' + parts[1] }}{% endif %}",
            "<think>old</think>new<|im_end|>",
            ["<think>", "</think>"],
        ),
        (
            "{{ ('<|im_user|>' ~ text ~ eos_token) | replace('</think>', '') }}",
            "<|im_user|>oldnew<|im_end|><|im_end|>",
            ["<|im_user|>", "<|im_end|>"],
        ),
        ("{{ strftime_now('%f')[:0] }}{{ text }}\n", "old</think>new<|im_end|>", []),
    ],
)
def test_template_control_tokens_are_preserved(
    server, template, expected_prompt, expected_control_tokens
):
    body = {
        "messages": [GREETING, make_assistant_message("old</think>new<|im_end|>"), GREETING],
        "chat_template": "{% set text = messages[1].content %}" + template,
    }
    response = post_request(server, "chat", body, settings=SETTINGS)
    assert (response.prompt, response.control_tokens) == (expected_prompt, expected_control_tokens)


def test_rejects_nondeterministic_template(server):
    template = "{% for _ in range(99) %}{{ range(9) | random }}{% endfor %}{{ messages | string }}"
    body = {"messages": [build_user_message("<|im_end|>")], "chat_template": template}
    response = post_request(server, "chat", body, settings=SETTINGS)
    assert response.status == 400
    assert "deterministic chat template" in str(response.body)
