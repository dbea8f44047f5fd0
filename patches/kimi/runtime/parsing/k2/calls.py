"""Writers that emit K2's tool calls: a single call, or the JSON list that a grammar forces."""

import logging

from ..json_scanner import INVALID, MemberScanner, StringScanner, parse_json, unquote_string
from ..output_buffer import OutputBuffer
from ..parts import ParserDelta
from ..type_coercion import TypeCoercer, decode_double_encoded
from .call_ids import CallIdAllocator, extract_tool_name, is_opaque_id
from .tool_inference import infer_tool_name

logger = logging.getLogger(__name__)


class K2OutputBuffer(OutputBuffer):
    """An output buffer that also makes call ids unique in the conversation."""

    _id_allocator: CallIdAllocator | None = None

    def add_call(self, raw_id: str | None, name: str) -> int:
        """Begin a call with a unique id based on the model's `raw_id`, and return its index."""
        self._id_allocator = self._id_allocator or CallIdAllocator(self.options.previous_call_ids)
        call_id = self._id_allocator.allocate_id(raw_id or "", name)
        if raw_id not in (call_id, None):
            self.repairs.add("id")
        return self.begin_call(call_id, name)


class CallWriter:
    """Streams the arguments of one call.

    The arguments pass through four stages, and each stage can buffer text. The first strips outer
    whitespace. The second buffers a string, which may be arguments that are encoded twice. The
    third buffers the arguments of an unnamed call until its tool is inferred. The fourth coerces
    types.
    """

    def __init__(
        self,
        buffer: K2OutputBuffer,
        call_id: str | None,
        name: str | None = None,
        can_infer_name: bool = True,
    ) -> None:
        """Start a call. One that a grammar forces as plain JSON has a `name` and no `call_id`."""
        self.last_char = ""  # the last non-whitespace character of the arguments
        self._buffer = buffer
        self._id = call_id
        self._string_scanner = StringScanner()
        self._pending_whitespace: list[str] = []
        self._pending_string: list[str] = []
        self._unnamed_arguments: list[str] | None = None  # not None while the call has no name
        # If both `_coercer` and `_unnamed_arguments` are None, the call is dropped.
        self._coercer: TypeCoercer | None = None
        self._index = 0
        options = buffer.options
        if buffer.is_at_call_limit:
            if not options.tools:
                buffer.repairs.add("dropped-call")
            return
        name = name or extract_tool_name(call_id or "", options.tools)
        self._can_infer_name = can_infer_name and not name and is_opaque_id(call_id or "")
        if self._can_infer_name and (options.named_tool or len(options.tools) == 1):
            name = options.named_tool or options.tools[0].name
        if name:
            self._begin_call(name)
        else:
            self._unnamed_arguments = []

    @property
    def in_string(self) -> bool:
        return self._string_scanner.in_string

    def end_string(self) -> None:
        """End a string that the model never closed."""
        self._string_scanner = StringScanner()

    def write(self, text: str) -> None:
        self._string_scanner.scan_text(text)
        body = text.rstrip()
        if not body:
            self._pending_whitespace.append(text)
            return
        trailing = text[len(body) :]
        if not self.last_char:
            body = body.lstrip()
        elif self._pending_whitespace:
            body = "".join(self._pending_whitespace) + body
        self._pending_whitespace = [trailing] if trailing else []
        if self._pending_string or (not self.last_char and body[0] == '"'):
            self._pending_string.append(body)
        else:
            self._emit_arguments(body)
        self.last_char = body[-1]

    def close(self) -> None:
        buffer = self._buffer
        if string := "".join(self._pending_string):
            self._emit_arguments(decoded := decode_double_encoded(string))
            if decoded != string:
                buffer.repairs.add("types")
        if self._unnamed_arguments is not None:
            self._resolve_unnamed_call("".join(self._unnamed_arguments))
        if not (coercer := self._coercer):
            return
        is_truncated = self._is_truncated(coercer.is_open)
        buffer.end_call(coercer, is_truncated=is_truncated)
        if text := coercer.close() if self.last_char or is_truncated else "{}":
            buffer.deltas.append(ParserDelta("call", text, self._index))

    def _is_truncated(self, is_open: bool) -> bool:
        """Return whether the output was truncated, or the turn ended with incomplete JSON."""
        return self._buffer.is_truncated or (
            self._buffer.has_ended and (is_open or not self.last_char)
        )

    def _emit_arguments(self, text: str) -> None:
        if self._coercer:
            if text := self._coercer.write(text):
                self._buffer.deltas.append(ParserDelta("call", text, self._index))
        elif self._unnamed_arguments is not None:
            self._unnamed_arguments.append(text)

    def _begin_call(self, name: str) -> None:
        buffer = self._buffer
        self._index = buffer.add_call(self._id, name)
        if self._can_infer_name:
            buffer.repairs.add("guessed-name")
        self._coercer = TypeCoercer(buffer.options.get_tool_schema(name))

    def _resolve_unnamed_call(self, arguments: str) -> None:
        """Emit the call if its tool can be inferred, otherwise emit `arguments` as content."""
        buffer = self._buffer
        can_infer_name = self._can_infer_name and bool(arguments or not buffer.has_ended)
        tools, budget = buffer.options.tools, buffer.options.validation_budget
        if can_infer_name and (name := infer_tool_name(arguments or "{}", tools, budget)):
            self._begin_call(name)
            self._emit_arguments(arguments)
            return
        buffer.record_call_end(is_truncated=self._is_truncated(parse_json(arguments) is INVALID))
        buffer.repairs.add("unnamed-call" if arguments else "dropped-call")
        if arguments or not buffer.has_ended:
            logger.warning(
                "The tool call with id %.80r does not match exactly one declared tool. Its "
                "arguments are sent as content.",
                self._id,
            )
        if arguments:
            buffer.add_content(arguments)


class CallListWriter:
    """Parses `[{"name": ..., "parameters": {...}}, ...]`, vLLM's JSON form of required calls."""

    def __init__(self, buffer: K2OutputBuffer) -> None:
        self._buffer = buffer
        self._scanner = MemberScanner(object_depth=2)
        self._is_inside_call = False
        self._name: list[str] = []
        self._arguments_before_name: list[str] = []
        self._call: CallWriter | None = None

    @property
    def in_string(self) -> bool:
        return self._scanner.string_scanner.in_string

    def write(self, text: str) -> None:
        for role, token in self._scanner.scan_text(text):
            if role == "value":
                self._read_value(token)
            elif role in ("comma", "end"):
                self._begin_call_if_named()
            if role == "end":
                self.close()
            elif token == "{":
                self._is_inside_call = True

    def close(self) -> None:
        """End the current call of the list."""
        if self._call:
            self._call.close()
        elif self._is_inside_call and not self._buffer.is_at_call_limit:
            self._buffer.record_call_end(is_truncated=self._buffer.is_truncated)
            self._buffer.repairs.add("dropped-call")
        self._call, self._name, self._arguments_before_name = None, [], []
        self._is_inside_call = False

    def _read_value(self, token: str) -> None:
        if self._scanner.key == "name":
            self._name.append(token)
        elif self._scanner.key in ("parameters", "arguments"):
            (self._call.write if self._call else self._arguments_before_name.append)(token)

    def _begin_call_if_named(self) -> None:
        if self._name and not self._call:
            self._call = CallWriter(self._buffer, None, unquote_string("".join(self._name)))
            self._call.write("".join(self._arguments_before_name))
