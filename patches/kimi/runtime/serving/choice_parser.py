"""Parse one choice from the engine's outputs, for any API, and classify how it ended."""

from functools import partial

from kpatch.api.hooks.declared import real

from ..incidents import recorder, reporter
from ..parsing.interface import Codec
from ..parsing.parts import ParserDelta, ParserOptions, StartState
from ..request_context import ChoiceEnd, RequestOptions
from ..server_config import ParserClasses
from ..surface.engine import ChoiceOutput, GenerationError, Tokenizer
from .parser_metrics import InvocationRecorder

ENGINE_ERROR_MESSAGES = {
    "abort": "The engine aborted this response before its end. Send the request again.",
    "error": "The engine failed before the end of this response. Send the request again.",
}
"""The message for the client, by finish reason. Such a response must never look complete."""


def create_generation_error(message: str) -> Exception:
    """Return an error for which vLLM sends the status 500, so that clients retry."""
    error: Exception = real(GenerationError)(message)
    return error


def get_start_state(
    prompt_token_ids: list[int] | None, codec: Codec, parsers: ParserClasses
) -> StartState:
    """Return the parser's initial state, which depends on the end of the prompt."""
    start_state = codec.get_start_state(prompt_token_ids or ())
    # `deepseek_r1` treats the output as reasoning even if no tag opened the think block.
    return "reasoning" if start_state == "either" and parsers.has_deepseek_r1 else start_state


def get_stop_string(output: ChoiceOutput) -> str | None:
    """Return the stop string that matched. Other finish reasons also set `stop_reason`."""
    is_stop = output.finish_reason == "stop"
    return output.stop_reason if is_stop and isinstance(output.stop_reason, str) else None


def get_finish_reason(output: ChoiceOutput) -> str:
    """Return the finish reason, with "stop-string" instead of "stop" if a stop string matched."""
    return "stop-string" if get_stop_string(output) else output.finish_reason or "stop"


class ChoiceParser:
    """Parses one choice. Call `parse_delta` for each streaming output, or `parse_output` once."""

    def __init__(
        self,
        options: RequestOptions,
        request: object,
        parser_options: ParserOptions,
        tokenizer: Tokenizer,
        prompt_token_ids: list[int] | None,
        request_id: str,
    ) -> None:
        codec = options.server.get_codec(tokenizer)
        self.start_state = get_start_state(prompt_token_ids, codec, options.server.parsers)
        self.parser = codec.create_parser(parser_options, self.start_state)
        self._options, self._request, self._parser_options = options, request, parser_options
        self._request_id = request_id
        self._invocation_recorder = InvocationRecorder(request)
        self._recording = recorder.start_recording(tokenizer)
        self._call_deltas: list[ParserDelta] = []

    def parse_delta(self, output: ChoiceOutput) -> list[ParserDelta]:
        if output.finish_reason is not None:
            return self._finish_parsing(output, is_streaming=True)
        parts = self.parser.feed(output.text, output.token_ids)
        if self._recording:
            self._recording.add_token_ids(output.token_ids)
        if self._parser_options.parses_calls and self.parser.has_reasoning_ended:
            self._record_invocation(parts, is_streaming=True)
        return parts

    def replay_delta(self, output: ChoiceOutput) -> None:
        """Parse an output whose parts were already sent, and counted in the metrics."""
        parts = self.parser.feed(output.text, output.token_ids)
        self._call_deltas += (part for part in parts if part.kind == "call")
        if self._recording:
            self._recording.add_token_ids(output.token_ids)

    def parse_output(self, output: ChoiceOutput) -> list[ParserDelta]:
        return self._finish_parsing(output, is_streaming=False)

    def _record_invocation(self, parts: list[ParserDelta], *, is_streaming: bool) -> None:
        """Retain the calls in `parts` for validation, and update vLLM's tool parser metric."""
        has_call = False
        for part in parts:  # This runs for each token, and a comprehension would cost more.
            if part.kind == "call":
                has_call = True
                self._call_deltas.append(part)
        self._invocation_recorder.record_invocation(has_call, is_streaming)

    def _finish_parsing(self, output: ChoiceOutput, *, is_streaming: bool) -> list[ParserDelta]:
        """Parse the final `output`, and report the choice if it has repairs or calls."""
        parts = self.parser.finish(get_finish_reason(output), output.text, output.token_ids)
        is_reasoning_delta = is_streaming and not self.parser.has_reasoning_ended
        if self._parser_options.parses_calls and not is_reasoning_delta:
            self._record_invocation(parts, is_streaming=is_streaming)
        if self.parser.repairs or self._call_deltas:
            self._report_choice(output)
        return parts

    def _report_choice(self, output: ChoiceOutput) -> None:
        repair_kinds, save_incident = sorted(self.parser.repairs), None
        if self._recording:
            self._recording.add_token_ids(output.token_ids)
            settings = recorder.build_incident_settings(
                self._options, self._request, self._parser_options, self.start_state
            )
            incident = {"id": self._request_id, "repairs": repair_kinds, **settings}
            save_incident = partial(
                self._recording.save_incident,
                incident,
                output.finish_reason,
                get_stop_string(output),
            )
        reporter.report_choice(
            reporter.FinishedChoice(
                self._request_id,
                repair_kinds,
                self._call_deltas,
                self._parser_options.tools,
                output.finish_reason != "stop",
                save_incident,
            )
        )

    def get_choice_end(self, output: ChoiceOutput) -> ChoiceEnd:
        """Classify how the choice ended. `output` is its final output, and is already parsed."""
        reason = get_finish_reason(output)
        if reason in ENGINE_ERROR_MESSAGES:
            return ChoiceEnd("failed", error_message=ENGINE_ERROR_MESSAGES[reason])
        if reason not in ("stop", "stop-string"):  # "length", "repetition", or a future one
            return ChoiceEnd("limit")
        if self.parser.call_count and not self.parser.ends_inside_call:
            return ChoiceEnd("calls", has_incomplete_json="open-json" in self.parser.repairs)
        stop_string = get_stop_string(output)
        return ChoiceEnd("stop-string", stop_string) if stop_string else ChoiceEnd("turn")
