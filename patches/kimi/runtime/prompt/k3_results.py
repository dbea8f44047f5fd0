"""Order tool results for K3's encoder, which numbers the results after a turn by their position."""

from collections import defaultdict
from typing import Any

from . import text_joining
from .fields import get_function_name, get_nested
from .tool_results import pair_results

Message = dict[str, Any]

RESULT_CONTENT_ROLE = "kpatch_tool_result_content"
"""The role of a message whose content belongs to the preceding tool message."""

_MISSING_RESULT_NOTE = "[This call has no result.]"
_UNKNOWN_TOOL_NAME = "unknown"


def order_results(messages: list[Any]) -> list[Any]:
    """Copy `messages` with each result directly after its turn, at the index of its call.

    A note replaces a missing result if a later one needs its position. A result without a call
    stays where it is, and gets an index that no call of the preceding turn has.
    """
    messages = _inline_result_contents(messages)
    pairs = pair_results(messages, infers_unknown_ids=True)
    results_by_turn: dict[int, dict[int, list[Message]]] = defaultdict(dict)
    for index, position in sorted(pairs.items()):
        turn_results = results_by_turn[position.message_index]
        turn_results.setdefault(position.call_index, []).append(messages[index])
    ordered: list[Any] = []
    trailing_notes: list[Message] = []
    results_end = 0
    for index, message in enumerate(messages):
        role = get_nested(message, "role")
        if role == "assistant":
            results = results_by_turn.get(index, {})
            turn, *tool_messages = _build_turn(message, results)
            result_count = max(results, default=-1) + 1
            ordered += [turn, *tool_messages[:result_count]]
            trailing_notes, results_end = tool_messages[result_count:], len(ordered)
        elif role != "tool":
            ordered.append(message)
        elif index not in pairs:
            ordered[results_end:results_end], trailing_notes = trailing_notes, []
            name = message.get("name")
            name = name if name and isinstance(name, str) else _UNKNOWN_TOOL_NAME
            ordered.append({**message, "tool_call_id": "", "name": name})
    return ordered


def _inline_result_contents(messages: list[Any]) -> list[Any]:
    inlined: list[Any] = []
    for message in messages:
        is_content = get_nested(message, "role") == RESULT_CONTENT_ROLE
        if is_content and inlined and get_nested(inlined[-1], "role") == "tool":
            inlined[-1] = _merge_results([inlined[-1], message])
        else:
            inlined.append(message)
    return inlined


def _build_turn(message: Message, results: dict[int, list[Message]]) -> list[Message]:
    """Return the assistant `message`, followed by one tool message for each of its calls.

    The ids are replaced with unique ones, because vLLM and the encoder sort results by id again.
    """
    calls, tool_messages = [], []
    for call_index, call in enumerate(message.get("tool_calls") or ()):
        call_id = f"call_{call_index}"
        calls.append({**call, "id": call_id} if isinstance(call, dict) else call)
        result = _merge_results(results.get(call_index) or [{"content": _MISSING_RESULT_NOTE}])
        tool_messages.append(
            {**result, "role": "tool", "tool_call_id": call_id, "name": get_function_name(call)}
        )
    return [{**message, "tool_calls": calls} if calls else message, *tool_messages]


def _merge_results(results: list[Message]) -> Message:
    if len(results) == 1:
        return results[0]
    parts: list[Any] = []
    for result in results:
        content = result.get("content") or []
        parts += [text_joining.to_text_part(content)] if isinstance(content, str) else content
    return {**results[0], "content": text_joining.merge_adjacent_texts(parts)}
