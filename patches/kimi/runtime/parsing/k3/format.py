"""The K3 implementation of the model format interface."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

from ..interface import Codec, EncoderFormat
from ..marker_matching import MarkerVocabulary
from .grammar_start import K3GrammarStart
from .parser import K3StreamParser
from .tags import CLOSE, CONTROLS, END, MATCHER, OPEN, SEPARATOR, format_tag
from .tokens import K3Tokens, ReasoningTokenCounter, StopStringFilter

_get_tokens = lru_cache(maxsize=8)(K3Tokens)
_RESPONSE_END = format_tag(CLOSE, "response")


@lru_cache(maxsize=8)
def get_codec(tokenizer: Any) -> Codec:
    tokens = _get_tokens(tokenizer)
    vocabulary = MarkerVocabulary(tokenizer.get_vocab(), CONTROLS, MATCHER)
    return Codec(
        vocabulary,
        tokens.get_start_state,
        partial(K3StreamParser, vocabulary=vocabulary),
        partial(ReasoningTokenCounter, tokens),
        partial(StopStringFilter, tokens),
    )


def find_tokenizer_mismatch(tokenizer: Any) -> str | None:
    """Render a test conversation, and return how its ids differ from K3's format, or None."""
    vocabulary = tokenizer.get_vocab()
    if missing := sorted(CONTROLS - vocabulary.keys()):
        return f"it has no token {missing[0]}"
    tag_text = format_tag(OPEN, "tools")
    messages = [{"role": "user", "content": tag_text}]
    for thinking, start in ((True, "reasoning"), (False, "content")):
        ids = tokenizer.apply_chat_template(
            messages,
            tokenize=True,
            return_dict=False,
            add_generation_prompt=True,
            thinking=thinking,
        )
        if ids[-1] != vocabulary[SEPARATOR] or K3Tokens(tokenizer).get_start_state(ids) != start:
            return "its prompts do not end in the tag that opens `think` or `response`"
    text = tokenizer.convert_tokens_to_string(tokenizer.convert_ids_to_tokens(ids))
    if tag_text not in text or text.count(OPEN) != ids.count(vocabulary[OPEN]) + 1:
        return "it encodes message text as control tokens, or does not preserve that text"
    return None


def _encode_prefill(reasoning: str, content: str, prompt: list[int], tokenizer: Any) -> list[int]:
    """Return the token ids that follow `prompt` for an assistant message that stays open."""
    encode_tag = _get_tokens(tokenizer).encode_tag

    def encode_text(text: str) -> list[int]:
        return tokenizer.encode(text, allow_special_tokens=False) if text else []

    think_tag = list(encode_tag(OPEN, "think"))
    if prompt[-len(think_tag) :] != think_tag:
        return encode_text(content)
    if not content:
        return encode_text(reasoning)
    tag_ids = encode_tag(CLOSE, "think") + encode_tag(OPEN, "response")
    return [*encode_text(reasoning), *tag_ids, *encode_text(content)]


def _create_grammar_start(
    tokenizer: Any, can_begin: Callable[[tuple[int, ...]], bool], is_structural_tag: bool
) -> K3GrammarStart:
    tokens = _get_tokens(tokenizer)
    return K3GrammarStart(tokens, can_begin, tokenizer.eos_token_id, is_structural_tag)


K3 = EncoderFormat(
    name="KimiK3",
    model_types=("kimi_k3", "kimi_k31"),
    get_codec=get_codec,
    has_template=False,
    end_of_message=END,
    has_call_ids=False,
    has_kpatch_parsers=False,
    find_tokenizer_mismatch=find_tokenizer_mismatch,
    encode_prefill=_encode_prefill,
    create_grammar_start=_create_grammar_start,
    content_delimiters=(
        (format_tag(OPEN, "response"), _RESPONSE_END),
        (_RESPONSE_END, _RESPONSE_END + format_tag(CLOSE, "message")),
    ),
)
