"""Unit tests for merging assistant messages into turns."""

import copy

from kpatch.patches.kimi.runtime.prompt.message_merging import merge_assistant_turns

IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}
CALL = {"id": "x", "function": {"name": "f", "arguments": '{"a": 1}'}}


def test_preserves_image_order():
    user_message = {"role": "user", "content": [IMAGE]}
    assistant_messages = [
        {"role": "assistant", "content": content} for content in ("See:", [IMAGE])
    ]
    assert merge_assistant_turns([user_message, *assistant_messages], continues_last=False) == [
        *(user_message, {"role": "assistant", "content": ["See:", IMAGE]})
    ]


def test_does_not_modify_input():
    """vLLM stores the request's messages."""
    messages = [{"role": "developer", "content": ""}, {"role": "assistant", "tool_calls": [CALL]}]
    original_messages = copy.deepcopy(messages)
    _, turn = merge_assistant_turns(messages, continues_last=False)
    assert turn["tool_calls"][0]["function"]["arguments"] == {"a": 1}
    assert messages == original_messages


def test_removes_empty_turns_unless_continued():
    empty_message, user_message = (
        {"role": "assistant", "content": ""},
        {"role": "user", "content": "Hi"},
    )
    assert merge_assistant_turns(
        [empty_message, user_message, empty_message], continues_last=True
    ) == [user_message, empty_message]
    assert merge_assistant_turns(
        [empty_message, user_message, empty_message], continues_last=False
    ) == [user_message]


def test_preserves_reasoning_embeddings():
    turn = {"role": "assistant", "content": "", "reasoning": {"type": "prompt_embeds", "data": "x"}}
    assert merge_assistant_turns([turn], continues_last=False) == [turn]
