"""Make the JSON of /v1/responses follow the Open Responses schema, which strict clients validate.

vLLM omits some required fields, and writes null for each optional field that has no value.
"""

from typing import Any

from ...request_context import StreamState

Json = dict[str, Any]

_NULLABLE_FIELDS = ("completed_at", "error", "safety_identifier", "prompt_cache_key")
_NUMERIC_FIELDS = ("top_logprobs", "presence_penalty", "frequency_penalty")


def normalize_event(body: Json, state: StreamState) -> None:
    """Normalize the response, item or content part of the streaming event `body` in place."""
    if "response" in body:
        normalize_response(body["response"], state)
    elif "item" in body:
        _normalize_item(body["item"])
    elif "part" in body:
        _normalize_content_part(body["part"])


def normalize_response(body: Json, state: StreamState) -> Json:
    """Normalize the response `body` in place, and return it."""
    body.update({key: body.get(key) for key in _NULLABLE_FIELDS}, store=state.is_stored)
    body.update({key: body.get(key) or 0 for key in _NUMERIC_FIELDS})
    text_config = state.text_config or body.get("text") or {}
    text = {key: value for key, value in text_config.items() if value is not None}
    body["text"] = {"format": {"type": "text"}, **text}
    if (text_format := body["text"]["format"])["type"] == "json_schema":
        text_format["strict"] = bool(text_format.get("strict"))
    for item in body["output"]:
        _normalize_item(item)
    return body


def _normalize_item(item: Json) -> None:
    for key in [key for key, value in item.items() if value is None]:
        del item[key]
    for part in item.get("content", ()):
        _normalize_content_part(part)


def _normalize_content_part(part: Json) -> None:
    if part["type"] == "output_text":
        part["logprobs"] = part.get("logprobs") or []
