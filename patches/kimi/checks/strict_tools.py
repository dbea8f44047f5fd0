"""Check that requests of each API get a tool grammar, and that it masks invalid arguments.

The masks come from vLLM's own structured-output manager.
"""

import os
import time
from typing import Any
from unittest import mock

from ..._lookup import import_definition
from .harness.builders import APIS, EOS, Json, build_expected_response, expand_markers
from .harness.scripted import ScriptedServer, open_scripted_server

_Manager = import_definition("v1.structured_output:StructuredOutputManager")
_Request = import_definition("v1.request:Request", containing="def from_engine_core_request")
_SCHEMA = {
    "type": "object",
    "properties": {"days": {"type": "integer", "maximum": 7}, "city": {"type": "string"}},
    "required": ["days", "city"],
}
_TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": _SCHEMA}}]
_ARGUMENTS = '{"city": "Ghent", "days": 3}'
_CALL = f"[S][C]functions.weather:0[A]{_ARGUMENTS}[/C][/S]"
_DAYS_PREFIX = 'Hm.[C]functions.weather:0[A]{"days": '
_TIMEOUT_SECONDS = 120
# Each case has a prefix that the mask must allow, and the next token, which it must reject.
_ALWAYS_MASKED = (
    ("Hm.</think>[S][C]functions.", "x"),
    (_DAYS_PREFIX, '"'),
    ('Hm.</think>[S][C]functions.weather:0[A]{"days": 3', "}"),
)


def check() -> str:
    with open_scripted_server() as server, mock.patch.dict(os.environ, KPATCH_STRICT_TOOLS="1"):
        os.environ.pop("VLLM_ENFORCE_STRICT_TOOL_CALLING", None)
        manager = _Manager(server.components.config)
        expected = build_expected_response("Hm.", calls=[("functions.weather:0", _ARGUMENTS)])
        for api in APIS:
            for choice in ("auto", "required"):
                request: Json = {"tools": _TOOLS, "tool_choice": choice}
                server.assert_response(
                    f"Hm.</think>{_CALL}", expected, apis=[api], steps=[5], **request
                )
                _check_masks(server, manager, f"{api}, {choice}", is_forced=choice == "required")
    return "each API constrains names and arguments, and a forced call cannot be left out"


def _check_masks(server: ScriptedServer, manager: Any, label: str, *, is_forced: bool) -> None:
    cases = [(f"Hm.</think>{_CALL}{EOS}", ""), *_ALWAYS_MASKED]
    cases.append(("Hm.", EOS) if is_forced else (f"Hm.</think>No need.{EOS}", ""))
    cases.append((f'{_DAYS_PREFIX}3.0, "city": ""}}[/C]', ""))
    # KPATCH_STRICT_TOOLS does not enforce bounds
    cases.append((_DAYS_PREFIX, "8") if is_forced else (f"{_DAYS_PREFIX}8,", ""))
    cases.append((f"{_DAYS_PREFIX}1.", "5") if is_forced else (f"{_DAYS_PREFIX}1.5,", ""))
    core = server.components.core
    for allowed, masked in cases:
        expected_ids = core.encode(expand_markers(allowed))
        actual_ids = _get_allowed_prefix(
            manager, core.request, expected_ids + core.encode(masked), label
        )
        if actual_ids != expected_ids:
            raise AssertionError(
                f"the mask ({label}) allowed {core.decode(actual_ids)!r}, "
                f"expected {expand_markers(allowed)!r}"
            )


def _get_allowed_prefix(
    manager: Any, core_request: Any, tokens: list[int], label: str
) -> list[int]:
    """Return the longest prefix of `tokens` that the grammar of `core_request` allows."""
    request = _Request.from_engine_core_request(core_request, None)
    if request.structured_output_request is None:
        raise AssertionError(f"the request ({label}) reached the engine with no grammar")
    manager.grammar_init(request)
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    while (grammar := request.structured_output_request.grammar) is None:
        if time.monotonic() > deadline:
            raise AssertionError(f"the grammar ({label}) did not compile in {_TIMEOUT_SECONDS} s")
        time.sleep(0.005)
    request_id = request.request_id
    for index, token in enumerate(tokens):
        mask = manager.grammar_bitmask({request_id: request}, [request_id], {})
        if not (
            int(mask[0, token // 32]) >> token % 32 & 1
            and grammar.accept_tokens(request_id, [token])
        ):
            return tokens[:index]
    return tokens
