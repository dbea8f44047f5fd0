"""Convert an exception in a grammar into a failed request. Uncaught, it stops vLLM's engine."""

import logging
import weakref
from typing import Any

from kpatch.api.hooks.declared import offers, real

from ..surface.grammar import FinishReason, Grammar, Request, RequestWithTokenLimit

logger = logging.getLogger(__name__)


class GrammarErrorBoundary:
    """After a grammar exception, allow all tokens and fail the request at the next one."""

    def __init__(self, request: Request) -> None:
        self.grammar: Grammar | None = None
        self.should_reject_all = False
        self._request_id = request.request_id
        # Use a weak reference: the request refers to its grammar, and the engine rarely collects
        # reference cycles.
        self._request_ref = weakref.ref(request) if offers(request, RequestWithTokenLimit) else None

    def fail_request(self) -> None:
        """Fail the request, and log the exception that is being handled."""
        logger.exception(
            "The grammar of request %r failed; the request ends with an error.", self._request_id
        )
        self.grammar, self.should_reject_all = None, self._request_ref is None
        if self._request_ref and (request := self._request_ref()):
            request.max_tokens = min(request.max_tokens, request.num_output_tokens + 1)
            request.get_finished_reason = lambda: real(FinishReason).ERROR

    def accept_tokens(self, request_id: str, tokens: list[int]) -> bool:
        try:
            return self.grammar is None or self.grammar.accept_tokens(request_id, tokens)
        except Exception:
            self.fail_request()
            return not self.should_reject_all

    def validate_tokens(self, tokens: list[int]) -> list[int]:
        try:
            return [] if self.grammar is None else self.grammar.validate_tokens(tokens)
        except Exception:
            self.fail_request()
            return []

    def rollback(self, num_tokens: int) -> None:
        try:
            if self.grammar is not None:
                self.grammar.rollback(num_tokens)
        except Exception:
            self.fail_request()

    def fill_bitmask(self, bitmask: Any, batch_index: int) -> None:
        try:
            if self.grammar is not None:
                self.grammar.fill_bitmask(bitmask, batch_index)
                return
        except Exception:
            self.fail_request()
        bitmask[batch_index].fill_(-1)
