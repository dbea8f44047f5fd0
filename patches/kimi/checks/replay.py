"""The part of `kpatch replay` that runs in vLLM's interpreter.

The scripted model generates the output of each input line, and the response that a client would
receive is recorded.
"""

import itertools
import json
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any
from unittest import mock

from prometheus_client import REGISTRY

from .fake_tokenizer import k3_model
from .fake_tokenizer import model as k2_model
from .harness import asgi_client, k3_builders, server
from .harness.api_conversion import REQUEST_CONVERTERS
from .harness.builders import ALL_TOKENS, EOS, Json, build_user_message
from .harness.fake_engine import Output
from .harness.model import train_small_tokenizer, write_model
from .harness.scripted import ScriptedServer, open_scripted_server, run_coroutine

_REPORTER_MODULE = "vllm._kpatch.kimi.runtime.incidents.reporter"
_TOKENS_PER_STEP = 8  # The number of tokens per step with seven draft tokens.
_MAX_TRAINING_CHARS = 500_000
# The first user message tells the harness's chat template in which state the response starts.
# Unlike template arguments, this works in every API and on every release.
_FIRST_MESSAGES = {"reasoning": "Hi", "content": "thinking off", "either": "prefill off"}


def check(lines_file: str, results_file: str, model: str | None) -> str:
    """Replay each line of `lines_file`, and append one JSON result per line to `results_file`.

    `model` is a directory with the model's real tokenizer, or None to use a fake tokenizer.
    """
    lines = json.loads(Path(lines_file).read_bytes())
    with tempfile.TemporaryDirectory() as temporary_directory, open(results_file, "a") as results:
        model_directories: dict[bool, Path] = {}
        for line in lines:
            is_k3 = _is_k3(line)
            if is_k3 not in model_directories:
                model_directories[is_k3] = _write_replay_model(
                    lines, Path(tempfile.mkdtemp(dir=temporary_directory)), model, is_k3
                )
            parser = k3_builders.PARSER if is_k3 else "kimi_k2"
            parser_names = {
                kind: line.get(f"{kind}_parser", parser) for kind in ("reasoning", "tool")
            }
            flags = ["--chat-template", str(Path(server.__file__).with_name("template.jinja"))]
            flags = [*k3_builders.FLAGS] if is_k3 else flags
            with open_scripted_server(
                model_directories[is_k3], flags=flags, **parser_names
            ) as scripted_server:
                previous_repairs, previous_invalid_calls = _read_counters()
                response = _replay_line(line, scripted_server, has_real_ids=model is not None)
                repairs, invalid_calls = _read_counters()
            result = {
                "reply": response,
                "repairs": sorted(repairs - previous_repairs),
                "invalid_calls": sorted((invalid_calls - previous_invalid_calls).elements()),
            }
            print(json.dumps(result), file=results, flush=True)
    return f"{len(lines)} responses"


def _is_k3(line: Json) -> bool:
    """Return whether `line` is K3 output, from its parser names or else from its tags."""
    parser_name = line.get("tool_parser") or line.get("reasoning_parser")
    return bool(parser_name == k3_builders.PARSER if parser_name else "<|sep|>" in line["output"])


def _write_replay_model(lines: list[Json], directory: Path, model: str | None, is_k3: bool) -> Path:
    if is_k3:
        return k3_model.write_model(directory, Path(model) if model else None)
    if model:
        return k2_model.write_model(directory, Path(model))
    # Train the tokenizer on the outputs, so that its tokens are about as long as Kimi's.
    text = "\n".join(line["output"] for line in lines)[:_MAX_TRAINING_CHARS]
    return write_model(directory, train_small_tokenizer(text.splitlines()))


def _replay_line(line: Json, scripted_server: ScriptedServer, *, has_real_ids: bool) -> Json:
    """Return the normalized response for `line`, or an object with the key "error"."""
    core, api = scripted_server.components.core, line.get("api", "chat")
    finish_reason, is_streamed = line.get("finish_reason", "stop"), line.get("stream", True)
    tokenizer, ends_turn = core.llm.renderer.tokenizer, finish_reason == "stop"
    ids = _get_recorded_ids(line, tokenizer, ends_turn=ends_turn) if has_real_ids else None
    ids = ids or _encode_output(line, tokenizer, ends_turn=ends_turn)
    core.set_script(
        Output("", finish_reason),
        line.get("step") or _TOKENS_PER_STEP if is_streamed else ALL_TOKENS,
    )
    body = {**REQUEST_CONVERTERS[api](_build_request(line)), "model": server.MODEL_NAME}
    if isinstance(tool_choice := body.get("tool_choice"), dict):
        custom_choice = {"type": "custom", "name": tool_choice.get("name")}
        body["tool_choice"] = custom_choice if custom_choice in body["tools"] else tool_choice
    with mock.patch.object(core, "encode", lambda _: ids):
        status, text = run_coroutine(
            asgi_client.send_asgi_request(
                scripted_server.components.app,
                asgi_client.PATHS[api],
                {**body, "stream": is_streamed},
            )
        )
    try:
        if status != 200:
            raise AssertionError(f"HTTP {status}: {text[:300]}")
        events = asgi_client.parse_events(text) if is_streamed else []
        response_body = (
            asgi_client.assemble_response(api, events) if is_streamed else json.loads(text)
        )
        response = asgi_client.normalize_response(api, response_body)
        if api == "responses":
            response["tool_calls"] = _get_responses_calls(response_body["output"], events)
        elif api == "messages":
            blocks = (block for block in response_body["content"] if block["type"] == "tool_use")
            for call, block in zip(response["tool_calls"], blocks, strict=True):
                call["id"] = block["id"]  # `normalize_response` converts it to the chat API's form.
        return response
    except AssertionError as error:
        return {"error": str(error)}
    except (LookupError, TypeError, ValueError) as error:
        return {"error": f"the response is malformed ({error!r})"}


def _get_responses_calls(items: list[Json], events: list[Json]) -> list[Json]:
    """Return the function calls and the custom tool calls among the output `items`."""
    calls = []
    for index, item in enumerate(items):
        if item["type"] == "function_call":
            fields = {"arguments": item["arguments"]}
        elif item["type"] == "custom_tool_call":
            deltas = (
                event["delta"]
                for event in events
                if event["type"] == "response.custom_tool_call_input.delta"
                and event["output_index"] == index
            )
            fields = {"arguments": "".join(deltas) or item["input"], "type": "custom"}
        else:
            continue
        calls.append({"id": item["call_id"], "name": item["name"], **fields})
    return calls


def _get_recorded_ids(line: Json, tokenizer: Any, *, ends_turn: bool) -> list[int] | None:
    """Return the token ids recorded in `line`, or None if they do not decode to its output.

    That happens if the output was edited, or if the ids come from another tokenizer.
    """
    ids: list[int] = line.get("token_ids", [])
    if not ids or max(ids) >= len(tokenizer):
        return None
    # The recorded output does not include the end-of-turn token.
    candidates = (ids, ids[:-1]) if ends_turn else (ids,)
    return ids if line["output"] in map(tokenizer.decode, candidates) else None


def _encode_output(line: Json, tokenizer: Any, *, ends_turn: bool) -> list[int]:
    """Return the token ids for the output of `line`.

    The text is split inside each marker that "literal" lists, so that the marker is encoded as
    ordinary tokens and not as its special token.
    """
    text = line["output"] + (k3_builders.EOS if _is_k3(line) else EOS) * ends_turn
    boundaries = [0, *(offset + 1 for offset in sorted(line.get("literal", ()))), len(text)]
    segments = (text[start:end] for start, end in itertools.pairwise(boundaries))
    return [
        token_id
        for segment in segments
        for token_id in tokenizer.encode(segment, add_special_tokens=False)
    ]


def _build_request(line: Json) -> Json:
    """Return a chat request with the options that `line` records."""
    text = line["output"]
    reasoning_end_markers = (
        "</think>",
        k3_builders.format_close_tag("think"),
        k3_builders.format_open_tag("response"),
    )
    is_truncated = line.get("finish_reason") in ("length", "repetition")
    has_reasoning = is_truncated or any(marker in text for marker in reasoning_end_markers)
    start = "either" if text.startswith("<think>") else "reasoning" if has_reasoning else "content"
    request: Json = {"messages": [build_user_message(_FIRST_MESSAGES[line.get("start", start)])]}
    for call_id in line.get("earlier_ids", ()):
        name = call_id.removeprefix("functions.").rpartition(":")[0] or "tool"
        call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": "{}"}}
        request["messages"] += [
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": call_id, "content": "Done."},
        ]
    if tools := line.get("tools"):
        request["tools"] = [_to_chat_tool(tool, line.get("api")) for tool in tools]
        request |= {key: line[key] for key in ("tool_choice", "parallel_tool_calls") if key in line}
    if stop := line.get("stop"):
        request["stop"] = [stop] if isinstance(stop, str) else stop
    if line.get("include_reasoning") is False:
        request["include_reasoning"] = False
    if line.get("flush") is False:
        request["chat_template_kwargs"] = {"force_nonempty_content": False}
    if _is_k3(line) and line.get("start", start) == "content":
        request.setdefault("chat_template_kwargs", {})["thinking"] = False
    if line.get("structured"):
        request["structured_outputs"] = {"json_object": True}
    return request


def _to_chat_tool(tool: Json | str, api: str | None) -> Json:
    """Convert `tool`, which is a name or a tool in the format of any API, to the chat format.

    A custom tool stays one if `api` is /v1/responses, because its calls have their own item type.
    """
    if api == "responses" and isinstance(tool, dict) and tool.get("type") == "custom":
        return {"type": "custom", "name": tool.get("function", tool)["name"]}
    function = {"name": tool} if isinstance(tool, str) else tool.get("function", tool)
    schema = function.get("parameters") or function.get("input_schema") or {"type": "object"}
    return {"type": "function", "function": {"name": function["name"], "parameters": schema}}


def _read_counters() -> tuple[Counter[str], Counter[str]]:
    """Return the counts of repairs and of invalid calls, after pending calls are validated."""
    if reporter := sys.modules.get(_REPORTER_MODULE):
        reporter.get_validation_queue().wait_until_idle()
    return (
        _read_counter("kpatch_repairs_total", "kind"),
        _read_counter("kpatch_invalid_calls_total", "reason"),
    )


def _read_counter(name: str, label: str) -> Counter[str]:
    families = REGISTRY.restricted_registry([name]).collect()
    return Counter(
        {sample.labels[label]: int(sample.value) for item in families for sample in item.samples}
    )
