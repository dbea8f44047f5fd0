"""The output buffer that the parsers of all formats write to."""

from .parts import ParserDelta, ParserOptions, RepairKind, merge_deltas
from .type_coercion import TypeCoercer


class OutputBuffer:
    """Collects the deltas that are ready to be returned, and records what has been emitted."""

    def __init__(self, options: ParserOptions) -> None:
        self.options = options
        self.deltas: list[ParserDelta] = []
        self.reasoning: list[str] = []  # retained in case it must be repeated as content
        self.call_count = 0
        self.has_content = False
        self.repairs: set[RepairKind] = set()
        self.has_ended = False  # whether the model's output has ended
        self.is_truncated = False  # whether it ended before the model ended its turn
        self.ends_inside_call = False
        self.is_last_call_truncated = False

    @property
    def is_at_call_limit(self) -> bool:
        return self.call_count == self.options.max_calls

    def add_content(self, text: str) -> None:
        self.has_content = True
        self.deltas.append(ParserDelta("content", text))

    def begin_call(self, call_id: str, name: str) -> int:
        """Emit the first delta of a tool call, and return the call's index."""
        self.deltas.append(ParserDelta("call", "", self.call_count, call_id, name))
        self.call_count += 1
        return self.call_count - 1

    def record_call_end(self, *, is_truncated: bool) -> None:
        """Record that a call has ended, whether or not it was emitted."""
        self.ends_inside_call = is_truncated
        if is_truncated:
            self.repairs.add("cut-call")

    def end_call(self, coercer: TypeCoercer, *, is_truncated: bool) -> None:
        """Record the end and the repairs of a call whose arguments were emitted by `coercer`."""
        self.record_call_end(is_truncated=is_truncated)
        self.is_last_call_truncated = is_truncated
        if coercer.is_open and not is_truncated:
            self.repairs.add("open-json")
        if coercer.has_coerced:
            self.repairs.add("types")

    def should_flush_reasoning(self, finish_reason: str) -> bool:
        """Return whether to repeat the reasoning as content if there is no content and no call."""
        is_enabled = self.options.flushes_reasoning and self.options.includes_reasoning
        return is_enabled and finish_reason == "length" and bool(self.reasoning)

    def take_final_deltas(self, finish_reason: str) -> list[ParserDelta]:
        """Flush the reasoning if that applies, then remove and return the remaining deltas."""
        if self.should_flush_reasoning(finish_reason) and not (self.has_content or self.call_count):
            self.add_content("".join(self.reasoning))
            self.repairs.add("flush")
        self.reasoning.clear()
        return self.take_deltas()

    def take_deltas(self) -> list[ParserDelta]:
        """Remove and return the buffered deltas, with consecutive ones merged."""
        deltas, self.deltas = self.deltas, []
        return merge_deltas(deltas) if len(deltas) > 1 else deltas
