"""With KPATCH_INCIDENTS=FILE, save each reported response as an input line for `kpatch replay`."""

import functools
import itertools
import os
import re
from collections.abc import Sequence
from datetime import datetime, timezone
from typing import Any

from ..parsing.parts import ParserOptions, StartState
from ..prompt.tools import get_field
from ..request_context import RequestOptions
from ..surface.engine import Tokenizer
from .file_writer import IncidentFile

_END_OF_TURN = {"finish_reason": "stop", "stop_string": None}
_get_incident_file = functools.cache(IncidentFile)


class Recording:
    """The token ids of one choice, which are saved if it has a repair or an invalid call."""

    def __init__(self, path: str, tokenizer: Tokenizer) -> None:
        self._file = _get_incident_file(path)
        self._tokenizer = tokenizer
        self._token_ids: list[int] = []
        self._max_step_size = 0

    def add_token_ids(self, token_ids: Sequence[int]) -> None:
        self._token_ids += token_ids
        self._max_step_size = max(self._max_step_size, len(token_ids))

    def save_incident(
        self,
        line: dict[str, Any],
        finish_reason: str | None,
        stop_string: str | None,
        invalid_reasons: Sequence[str],
    ) -> None:
        """Queue `line` with the output added. The writer thread decodes the tokens."""
        finish_fields = {"finish_reason": finish_reason, "stop_string": stop_string}
        output_ids = self._token_ids[:-1] if finish_fields == _END_OF_TURN else self._token_ids

        def build_line() -> dict[str, Any]:
            text, literal_offsets = _decode_with_literal_offsets(output_ids, self._tokenizer)
            token_fields = {
                "literal": literal_offsets,
                "step": self._max_step_size,
                "token_ids": self._token_ids,
            }
            call_fields = {"invalid_calls": invalid_reasons} if invalid_reasons else {}
            return {**line, **call_fields, **finish_fields, "output": text, **token_fields}

        self._file.enqueue_line(build_line)


def start_recording(tokenizer: Tokenizer) -> Recording | None:
    """Return a new `Recording`, or None if KPATCH_INCIDENTS is not set."""
    path = os.environ.get("KPATCH_INCIDENTS")
    return Recording(path, tokenizer) if path else None


def build_incident_settings(
    options: RequestOptions, request: object, parser_options: ParserOptions, start_state: StartState
) -> dict[str, Any]:
    """Return the settings that affect parsing, as the fields of a chat request.

    The result contains no text from the prompt.
    """
    tool_choice: object = "required" if parser_options.requires_call else "auto"
    if parser_options.named_tool:
        tool_choice = {"type": "function", "function": {"name": parser_options.named_tool}}
    custom_names = {
        get_field(tool, "name")
        for tool in get_field(request, "tools") or ()
        if get_field(tool, "type") == "custom"
    }
    return {
        "time": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        "api": options.api,
        "stream": bool(get_field(request, "stream")),
        "reasoning_parser": options.server.parser_names[0],
        "tool_parser": options.server.parser_names[1],
        "tools": [
            {"type": "custom", "name": tool.name}
            if tool.name in custom_names
            else {
                "type": "function",
                "function": {"name": tool.name, "parameters": tool.parameters},
            }
            for tool in parser_options.tools
        ],
        "tool_choice": "none" if parser_options.max_calls == 0 else tool_choice,
        "parallel_tool_calls": parser_options.max_calls != 1,
        "include_reasoning": parser_options.includes_reasoning,
        "stop": get_field(request, "stop") or [],
        "structured": parser_options.has_structured_output,
        "flush": parser_options.flushes_reasoning,
        "start": start_state,
        "earlier_ids": parser_options.previous_call_ids,
    }


def _decode_with_literal_offsets(
    token_ids: Sequence[int], tokenizer: Tokenizer
) -> tuple[str, list[int]]:
    """Return the decoded text, and the offsets at which ordinary tokens form a marker's text."""
    markers = {token: name for name, token in tokenizer.get_added_vocab().items()}
    marker_pattern = re.compile("|".join(map(re.escape, markers.values())) or "(?!)")
    text = ""
    literal_offsets: list[int] = []
    for are_markers, group in itertools.groupby(token_ids, markers.__contains__):
        if are_markers:
            text += "".join(map(markers.__getitem__, group))
            continue
        segment = tokenizer.convert_tokens_to_string(tokenizer.convert_ids_to_tokens(list(group)))
        literal_offsets += (len(text) + match.start() for match in marker_pattern.finditer(segment))
        text += segment
    return text, literal_offsets
