"""The K2 implementation of the model format interface."""

from functools import lru_cache, partial
from typing import Any

from ..interface import Codec, Markers, TemplateFormat
from ..marker_matching import MarkerVocabulary
from .call_ids import assign_native_ids
from .markers import (
    ARGUMENTS,
    CALL,
    CALL_END,
    END_OF_MESSAGE,
    MARKERS,
    MATCHER,
    SECTION,
    SECTION_END,
    THINK,
    THINK_END,
)
from .parser import K2StreamParser
from .tokens import K2Tokens, ReasoningTokenCounter, StopStringFilter


@lru_cache(maxsize=8)
def get_codec(tokenizer: Any) -> Codec:
    tokens = K2Tokens(tokenizer)
    vocabulary = MarkerVocabulary(tokenizer.get_vocab(), MARKERS, MATCHER)
    return Codec(
        vocabulary,
        tokens.get_start_state,
        partial(K2StreamParser, vocabulary=vocabulary),
        lambda start, _=False: ReasoningTokenCounter(tokens, start),
        lambda start, stop_strings, _=False: StopStringFilter(tokens, start, stop_strings),
    )


K2 = TemplateFormat(
    name="KimiK2",
    model_types=("kimi_k2", "kimi_k25"),
    get_codec=get_codec,
    has_template=True,
    end_of_message=END_OF_MESSAGE,
    has_call_ids=True,
    markers=Markers(THINK, THINK_END, SECTION, SECTION_END, CALL, ARGUMENTS, CALL_END),
    create_token_scanner=K2Tokens,
    create_text_parser=K2StreamParser,
    assign_call_ids=assign_native_ids,
)
