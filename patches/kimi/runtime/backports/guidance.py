"""Reject a constraint that needs the guidance backend, which cannot load Kimi's tokenizer."""

from kpatch.api.hooks.declared import real

from ..server_config import TEMPLATE_FORMAT
from ..surface.grammar import Constraint, EngineTokenizer, RequestValidationError


def reject_slow_tokenizer(constraint: Constraint, tokenizer: EngineTokenizer) -> None:
    """Raise a validation error if `constraint` uses guidance with Kimi's slow tokenizer."""
    if not (constraint._backend or "").startswith("guidance"):
        return
    from transformers import PreTrainedTokenizerFast

    if (
        not isinstance(tokenizer, PreTrainedTokenizerFast)
        and TEMPLATE_FORMAT.create_token_scanner(tokenizer).has_markers
    ):
        raise real(RequestValidationError)(
            "This structured output needs the 'guidance' backend, which cannot use Kimi's slow "
            "tokenizer. Remove the schema keywords that xgrammar does not support, such as "
            "multipleOf, uniqueItems or an unusual format; or, if the server selects guidance in "
            "--structured-outputs-config, serve with xgrammar."
        )
