"""Test the reasoning parser methods that the engine calls with token ids."""

import pytest

from tests.harness.serving import expand_markers

FAST_TOKENIZER_SETTINGS = {"slow": False}
TURN_HEADER = "<|im_assistant|>assistant<|im_middle|>"


@pytest.mark.parametrize(
    ("method", "texts", "expected"),
    [
        ("is_reasoning_end", [f"{TURN_HEADER}<think>"], False),
        ("is_reasoning_end", [f"{TURN_HEADER}<think></think>"], True),
        ("is_reasoning_end", [f"{TURN_HEADER}<think></think>Hi<|im_end|>{TURN_HEADER}"], False),
        (
            "is_reasoning_end",
            [f"{TURN_HEADER}<think></think>Hi<|im_end|>{TURN_HEADER}<think>Hm"],
            False,
        ),
        ("is_reasoning_end", [f"{TURN_HEADER}<think>Hm[C]"], True),
        ("is_reasoning_end", [f"{TURN_HEADER}Hello"], True),
        ("is_reasoning_end", ["Hm</think>Hi<|im_end|>"], True),
        ("is_reasoning_end_streaming", [f"{TURN_HEADER}<think>a</think>b", "a</think>b"], True),
        ("is_reasoning_end_streaming", [f"{TURN_HEADER}<think>a[S]", "[S]"], True),
        ("is_reasoning_end_streaming", [f"</think>{TURN_HEADER}<think>a", "a"], False),
        ("is_reasoning_end_streaming", [f"{TURN_HEADER}<think>", "<think>"], False),
        ("is_reasoning_end_streaming", [f"{TURN_HEADER}a", "a"], True),
        ("count_reasoning_tokens", ["<think>a</think>b"], 1),
    ],
)
def test_reasoning_parser_token_id_methods(server, method, texts, expected):
    arguments = [{"ids": expand_markers(text)} for text in texts]
    options = {
        "settings": FAST_TOKENIZER_SETTINGS,
        "kind": "reasoning",
        "method": method,
        "arguments": arguments,
    }
    assert server.call_worker("call_parser", **options) == expected
