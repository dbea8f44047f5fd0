"""Serialize the `logprobs` of a chat chunk. vLLM builds a pydantic model for each candidate."""

from itertools import islice
from typing import Any

from pydantic_core import to_json

from ...surface.engine import ChoiceOutput, Logprob

_MIN_LOGPROB = -9999.0


def serialize_logprobs(output: ChoiceOutput, top_count: int) -> str | None:
    """Return the logprobs of `output` as JSON, or None if vLLM must decode one of the tokens."""
    try:
        content = []
        for token_id, candidates in zip(output.token_ids, output.logprobs or (), strict=True):
            entry = _build_entry(candidates[token_id])
            entry["top_logprobs"] = list(map(_build_entry, islice(candidates.values(), top_count)))
            content.append(entry)
    except (LookupError, TypeError, ValueError):
        return None
    return str(to_json({"content": content}, inf_nan_mode="null"), "utf-8")


def _build_entry(logprob: Logprob) -> dict[str, Any]:
    if (token := logprob.decoded_token) is None:
        raise LookupError("`decoded_token` is None")
    value = max(logprob.logprob, _MIN_LOGPROB)
    return {"token": token, "logprob": value, "bytes": list(token.encode(errors="replace"))}
