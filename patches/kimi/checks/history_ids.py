"""Check that earlier tool calls and their results have Kimi's id format in the prompt."""

from .harness.asgi_client import PATHS
from .harness.builders import APIS, Json, build_user_message, expand_markers
from .harness.scripted import open_scripted_server

# Maps the id in the request to the id in the prompt. The first id is not in Kimi's format, and its
# replacement must not collide with the second id.
EXPECTED_IDS = {"call_a81f": "functions.clock:1", "functions.clock:0": "functions.clock:0"}


def check() -> str:
    messages = [
        build_user_message("Hi"),
        *(message for request_id in EXPECTED_IDS for message in _build_call_messages(request_id)),
    ]
    with open_scripted_server() as server:
        for api in APIS:
            prompt = server.send_request(api, "Hm.</think>Noon.", messages=messages).prompt
            for request_id, expected_id in EXPECTED_IDS.items():
                call = expand_markers(f'[C]{expected_id}[A]{{"was": "{request_id}"}}')
                if call not in prompt or f"{expected_id}\nresult of {request_id}" not in prompt:
                    raise AssertionError(
                        f"{PATHS[api]}: expected the id {expected_id} for the tool call "
                        f"{request_id} and its result, got the prompt {prompt!r}"
                    )
    return "in each API, an id that is not in Kimi's format is rewritten in a call and its result"


def _build_call_messages(call_id: str) -> list[Json]:
    """Return an assistant message with one tool call, and the tool message with its result."""
    function = {"name": "clock", "arguments": f'{{"was": "{call_id}"}}'}
    call = {"id": call_id, "type": "function", "function": function}
    return [
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call_id, "content": f"result of {call_id}"},
    ]
