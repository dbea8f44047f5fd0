"""An in-process server with scripted model output, for the checks of the patches.

Checks that use the same options share one server.
"""

import asyncio
import atexit
import contextlib
import json
import logging
import shutil
import tempfile
import traceback
from collections.abc import Coroutine, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from ...._lookup import create_skip_error
from . import asgi_client, server
from .api_conversion import REQUEST_CONVERTERS
from .builders import ALL_TOKENS, APIS, Json, build_user_message, expand_markers
from .fake_engine import Output
from .model import train_small_tokenizer, write_model

_Result = TypeVar("_Result")
_TIMEOUT_SECONDS = 300
_PLAIN_COMPLETION = {"model": server.MODEL_NAME, "prompt": "Hi", "logprobs": 1}
_LOOP = asyncio.new_event_loop()
_SERVERS: dict[str, server.ServerComponents] = {}


class ScriptedResponse(NamedTuple):
    normalized: Json
    """The response in the format that is common to all APIs."""
    body: Json
    """The response body in the API's own format. For a stream, it is assembled from `events`."""
    events: list[Json]
    prompt: str


class ScriptedServer(NamedTuple):
    """A synchronous client for an in-process server whose model output the caller chooses."""

    components: server.ServerComponents

    def post_body(
        self,
        api: str,
        body: Json,
        output: str,
        finish_reason: str = "stop",
        step: int | None = None,
    ) -> ScriptedResponse:
        """Send `body`, which is in the format of the API `api`. The model generates `output`.

        If `step` is set, the response is streamed with that many tokens per step.
        """
        self.components.core.set_script(
            Output(expand_markers(output), finish_reason), step or ALL_TOKENS
        )
        body = {"model": server.MODEL_NAME, "stream": bool(step), **body}
        status, text = run_coroutine(
            asgi_client.send_asgi_request(self.components.app, asgi_client.PATHS[api], body)
        )
        if status != 200:
            raise AssertionError(f"{asgi_client.PATHS[api]} returned HTTP {status}: {text[:300]}")
        events = asgi_client.parse_events(text) if step else []
        response_body = asgi_client.assemble_response(api, events) if step else json.loads(text)
        prompt = self.components.core.decode(self.components.core.request.prompt_token_ids)
        return ScriptedResponse(
            asgi_client.normalize_response(api, response_body), response_body, events, prompt
        )

    def send_request(
        self,
        api: str,
        output: str,
        finish_reason: str = "stop",
        step: int | None = None,
        **request: Any,
    ) -> ScriptedResponse:
        """Convert the chat fields in `request` to the format of `api`, and call `post_body`."""
        body = REQUEST_CONVERTERS[api]({"messages": [build_user_message("Hi")], **request})
        return self.post_body(api, body, output, finish_reason, step)

    def assert_response(
        self,
        output: str,
        expected: Json,
        finish_reason: str = "stop",
        apis: Sequence[str] = APIS,
        steps: Sequence[int | None] = (None, 1, 5),
        **request: Any,
    ) -> None:
        """Assert that `output` gives the response `expected`, for all `apis` and `steps`."""
        for api in apis:
            calls = expected["tool_calls"]
            if api == "messages":
                calls = [{**call, "arguments": json.loads(call["arguments"])} for call in calls]
            for step in steps:
                actual = self.send_request(api, output, finish_reason, step, **request).normalized
                if actual != {**expected, "tool_calls": calls}:
                    mode = f"streamed, {step} tokens per step" if step else "non-streaming"
                    raise AssertionError(
                        f"{asgi_client.PATHS[api]} ({mode}): for the model output {output!r}, "
                        f"expected {expected}, got {actual}"
                    )


@contextlib.contextmanager
def open_scripted_server(model: Path | None = None, **options: Any) -> Iterator[ScriptedServer]:
    """Yield a server for the model directory `model`, or for a small default model.

    `options` are passed to `start_server`.
    """
    with server.isolate_vllm(), _collect_logged_errors() as errors:
        key = repr((model, options))
        if key not in _SERVERS:
            _SERVERS[key] = _start_and_probe_server(model, options, errors)
        try:
            yield ScriptedServer(_SERVERS[key])
        except Exception as failure:
            if not errors:
                raise
            del _SERVERS[key]  # Its engine may have died.
            raise AssertionError(f"{failure}; vLLM logged {_describe_error(errors[0])}") from None


def _start_and_probe_server(
    model: Path | None, options: Json, errors: list[BaseException]
) -> server.ServerComponents:
    """Start a server and send one completion request.

    A completion uses no parser, so a failure outside kpatch's run-time code means that the harness
    does not support this vLLM. In that case the check is skipped.
    """
    try:
        model = model or write_model(create_process_directory(), train_small_tokenizer())
        components = run_coroutine(server.start_server(model, **options))
        status, text = run_coroutine(
            asgi_client.send_asgi_request(components.app, "/v1/completions", _PLAIN_COMPLETION)
        )
        if status != 200:
            raise AssertionError(f"/v1/completions returned HTTP {status}: {text[:300]}")
    except (Exception, SystemExit) as failure:
        root_error = errors[0] if errors else failure
        files = [frame.filename for frame in traceback.extract_tb(root_error.__traceback__)]
        # Use only the innermost frame in vLLM, because kpatch's decorators wrap all of start-up.
        if "/_kpatch/" in next((path for path in reversed(files) if "/vllm/" in path), ""):
            raise AssertionError(_describe_error(root_error)) from None
        raise create_skip_error(_describe_error(root_error)) from None
    return components


@contextlib.contextmanager
def _collect_logged_errors() -> Iterator[list[BaseException]]:
    """Collect the exceptions that vLLM logs, because a client only sees that the engine died."""
    errors: list[BaseException] = []
    factory = logging.getLogRecordFactory()

    # Use a record factory, because vLLM removes handlers when it configures logging.
    def make_record(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = factory(*args, **kwargs)
        if record.levelno >= logging.ERROR and record.exc_info and record.exc_info[1]:
            errors.append(record.exc_info[1])
        return record

    logging.setLogRecordFactory(make_record)
    try:
        yield errors
    finally:
        logging.setLogRecordFactory(factory)


def _describe_error(error: BaseException) -> str:
    frames = traceback.extract_tb(error.__traceback__)[-1:]
    location = "".join(f" ({frame.filename}:{frame.lineno})" for frame in frames)
    return f"{type(error).__name__}: {error}{location}"


def create_process_directory() -> Path:
    """Create a temporary directory that is deleted when the process exits.

    A server outlives the check that started it, and vLLM 0.18 reads the model directory later.
    """
    directory = tempfile.mkdtemp(prefix="kpatch-model-")
    atexit.register(shutil.rmtree, directory, ignore_errors=True)
    return Path(directory)


def run_coroutine(coroutine: Coroutine[Any, Any, _Result]) -> _Result:
    """Run `coroutine` on the event loop that all servers share, and return its result."""
    return _LOOP.run_until_complete(asyncio.wait_for(coroutine, _TIMEOUT_SECONDS))
