"""Convert previous tool call ids to Kimi's format, because the model imitates the prompt's ids."""

import contextlib
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any

from ..request_context import RequestContext, get_current_server_config
from ..server_config import TEMPLATE_FORMAT
from .fields import get_function_name, get_list
from .tool_results import get_call, pair_results

Calls = tuple[tuple[str, str], ...]
"""The id and the function name of each tool call."""

_ASSIGNED_IDS = ContextVar[list[str] | None]("kpatch_assigned_ids", default=None)


def normalize_call_ids(renderer: object, conversations: Sequence[list[Any]]) -> Sequence[list[Any]]:
    model_format = get_current_server_config(renderer).mode.model_format
    if not (model_format and model_format.has_call_ids):
        return conversations
    if context := RequestContext.get_current():
        context.update_options(restores_call_ids=True)
    return list(map(rewrite_call_ids, conversations))


@contextlib.contextmanager
def use_assigned_ids(ids: list[str]) -> Iterator[None]:
    """Use `ids` for a part of a conversation, because the other calls determine them too."""
    token = _ASSIGNED_IDS.set(ids)
    try:
        yield
    finally:
        _ASSIGNED_IDS.reset(token)


def list_calls(messages: list[Any]) -> Calls:
    return tuple(
        (str(call.get("id")), name)
        for message in messages
        for call in _get_calls(message)
        if (name := get_function_name(call))
    )


def _get_calls(message: object) -> list[Any]:
    return get_list(message, "tool_calls") if isinstance(message, dict) else []


def rewrite_call_ids(messages: list[Any]) -> list[Any]:
    """Rewrite the id of each tool call and of its result, without modifying `messages`."""
    if not (ids_and_names := list_calls(messages)):
        return messages
    ids = _ASSIGNED_IDS.get() or TEMPLATE_FORMAT.assign_call_ids(ids_and_names)
    if ids == [old_id for old_id, _ in ids_and_names]:
        return messages
    new_ids = iter(ids)
    rewritten = list(messages)
    for index, message in enumerate(messages):
        if calls := _get_calls(message):
            calls = [
                {**call, "id": next(new_ids)} if get_function_name(call) else call for call in calls
            ]
            rewritten[index] = {**message, "tool_calls": calls}
    for index, position in pair_results(messages, infers_unknown_ids=False).items():
        call_id = get_call(rewritten, position).get("id")
        rewritten[index] = {**messages[index], "tool_call_id": call_id}
    return rewritten
