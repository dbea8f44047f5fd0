"""The writer that emits one K3 tool call."""

import logging
import secrets

from ..output_buffer import OutputBuffer
from ..parts import ParserDelta
from ..type_coercion import TypeCoercer
from .arguments import ArgumentsWriter

logger = logging.getLogger(__name__)


class CallWriter:
    """Streams one call.

    If the call has no name, its arguments are emitted as content. A call beyond `max_calls` is
    dropped.
    """

    def __init__(self, buffer: OutputBuffer, name: str | None) -> None:
        options = buffer.options
        self.arguments = ArgumentsWriter()
        self._buffer = buffer
        self._index: int | None = None
        self._is_dropped = buffer.is_at_call_limit
        self._is_empty = True
        if not name and (name := options.named_tool):
            buffer.repairs.add("guessed-name")
        self._coercer = TypeCoercer(options.get_tool_schema(name))
        if self._is_dropped:
            if not options.tools:
                buffer.repairs.add("dropped-call")
        elif name:
            self._index = buffer.begin_call(f"call_{secrets.token_hex(12)}", name)
        else:
            buffer.repairs.add("unnamed-call")
            logger.warning("A tool call has no tool name. Its arguments are sent as content.")

    def write(self, text: str) -> None:
        """Emit `text`, which a method of `self.arguments` returned."""
        if text := text.lstrip() if self._is_empty else text:
            self._is_empty = False
            self._emit_arguments(self._coercer.write(text))

    def close(self) -> None:
        self.write(self.arguments.close())
        if self._is_empty and self._index is not None:
            self.write("{}")
        self._finish_call(is_truncated=False)

    def close_at_output_end(self) -> None:
        """End a call that has no closing tag. It counts as truncated if its JSON is incomplete."""
        self.write(self.arguments.truncate())
        self._finish_call(
            is_truncated=self._buffer.is_truncated or self._is_empty or self._coercer.is_open
        )

    def _finish_call(self, *, is_truncated: bool) -> None:
        buffer = self._buffer
        self._emit_arguments(self._coercer.close())
        if self._is_dropped:
            return
        if self._index is None:
            buffer.record_call_end(is_truncated=is_truncated)
        else:
            buffer.end_call(self._coercer, is_truncated=is_truncated)
        if self.arguments.has_dropped_value:
            buffer.repairs.add("dropped-text")

    def _emit_arguments(self, text: str) -> None:
        if not text or self._is_dropped:
            return
        if self._index is None:
            self._buffer.add_content(text)
        else:
            self._buffer.deltas.append(ParserDelta("call", text, self._index))
