"""Normalize the JSON of a /v1/responses request, and resolve its references to stored items."""

from collections.abc import Mapping
from typing import Any

from kpatch.api.hooks.declared import Call, around, real

from ...prompt import k3_encoding
from ...prompt.fields import filter_dicts, get_nested
from ...request_context import RequestContext, get_current_options
from ...server_config import ENCODER_FORMAT
from ...surface.requests import OutputItem, ResponsesHandler, StoredResponse, get_responses_handler
from ..errors import InvalidRequestError
from . import input_items

_STORE_HINT = "start the server with VLLM_ENABLE_RESPONSES_API_STORE=1"


def normalize_request(body: dict[str, Any], http_request: object, context: RequestContext) -> None:
    """Normalize `body` in place. Malformed values are left for vLLM to reject."""
    store = _get_response_store(http_request)
    if body.get("truncation") is None:
        body.pop("truncation", None)  # vLLM reads null as "auto"
    previous_id = body.get("previous_response_id")
    if isinstance(previous_id, str) and previous_id not in store:
        raise InvalidRequestError(
            f"Previous response with id {previous_id!r} not found. Send the full conversation in "
            f"`input` with `store: false`, or {_STORE_HINT}, which keeps responses until it stops.",
            parameter="previous_response_id",
            code="previous_response_not_found",
        )
    if body.get("conversation"):
        raise InvalidRequestError(
            "This server does not store conversations. Send the full conversation in `input`, "
            "without `conversation`.",
            parameter="conversation",
            code="unsupported_parameter",
        )
    if context.options.server.mode.model_format is ENCODER_FORMAT:
        k3_encoding.set_response_format(body, get_nested(body, "text", "format"))
    if isinstance(items := body.get("input"), list):
        if any(item.get("type") == "compaction" for item in filter_dicts(items)):
            raise InvalidRequestError(
                "This model cannot read a `compaction` item, which another provider encrypted. "
                "Send the conversation or a summary of it as messages.",
                parameter="input",
                code="unsupported_value",
            )
        body["input"] = input_items.normalize_items(_resolve_references(items, store))
        if items and not body["input"]:
            # All items were empty reasoning. Keep their turn, because an empty input is rejected.
            body["input"] = input_items.normalize_items([{"role": "assistant", "content": ""}])


def _get_response_store(http_request: object) -> Mapping[str, StoredResponse]:
    try:
        handler: ResponsesHandler = real(get_responses_handler)(http_request)
        return handler.response_store
    except AttributeError:  # `vllm launch render` has no Responses handler
        return {}


def _resolve_references(items: list[Any], store: Mapping[str, StoredResponse]) -> list[Any]:
    """Replace each reference in `items` with the item from a response in `store`."""
    referenced_ids = list(map(_get_referenced_id, items))
    required_ids = set(filter(None, referenced_ids))
    items_by_id: dict[str | None, dict[str, Any]] = {}
    for response in reversed(list(store.values()) if required_ids else ()):
        items_by_id |= {
            item.id: item.model_dump() for item in response.output if item.id in required_ids
        }
        if len(items_by_id) == len(required_ids):
            break
    if unknown_id := next(
        (item_id for item_id in referenced_ids if item_id and item_id not in items_by_id), None
    ):
        raise InvalidRequestError(
            f"Item with id {unknown_id!r} not found. Send `store: false`, so that the client sends "
            f"complete items and no `item_reference`, or {_STORE_HINT}.",
            parameter="input",
            code="item_not_found",
        )
    return [
        items_by_id[item_id] if item_id else item
        for item_id, item in zip(referenced_ids, items, strict=True)
    ]


def _get_referenced_id(item: object) -> str | None:
    """Return the id that `item` references, or None. A reference can omit its `type`."""
    if not (isinstance(item, dict) and item.get("id")):
        return None
    is_reference = item.get("type") == "item_reference" or not (item.get("type") or "role" in item)
    return str(item["id"]) if is_reference else None


@around
def wrap_input_converter(convert: Call) -> Any:
    """Decorate vLLM's input converter, which keeps only the text of the previous response."""
    options = get_current_options()
    if not (options and options.server.mode.model_format):
        return convert()
    if isinstance(items := convert["request_input"], str):
        items = [{"role": "user", "content": items}]
    output: list[OutputItem] = convert["prev_response_output"] or []
    messages = convert(
        # The system message is the earlier request's `instructions`, which do not carry over.
        prev_msg=[
            previous for previous in convert["prev_msg"] or () if previous["role"] != "system"
        ],
        prev_response_output=None,
        request_input=[*input_items.normalize_items(item.model_dump() for item in output), *items],
    )
    for message in messages:
        if not (isinstance(message, dict) and "role" in message):
            raise ValueError(f"Unsupported input item type: {dict(message).get('type')}")
    return messages
