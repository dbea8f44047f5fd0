"""Leading whitespace allows both a tool call and a response format, also in draft tokens."""

import functools
import random
import types

import numpy
import pytest
import torch
import xgrammar
from masking import build_tag
from vllm._kpatch.kimi.runtime.grammar.tools.calls import ToolCallGrammar
from vllm._kpatch.kimi.runtime.grammar.tools.calls_or_content import CallsOrContentGrammar
from vllm._kpatch.kimi.runtime.grammar.tools.compiler import ToolCompiler
from vllm.v1.structured_output.backend_xgrammar import XgrammarGrammar

from patches.kimi.checks.harness.builders import EOS, expand_markers

MARKERS = ["[S]", "[/S]", "[C]", "[/C]", "[A]"]
TEXTS = [EOS, *MARKERS, " ", "\n", "\t", "\r\n", "{", " {", "\n{", "}", " }", "a", " a"]
TEXTS += ["functions.f:0"]
BYTE_LEVEL = {ord(character): 0x100 + ord(character) for character in " \n\t\r"}
VOCABULARY = {expand_markers(text).translate(BYTE_LEVEL): index for index, text in enumerate(TEXTS)}


@functools.cache
def compile_tools():
    tokenizer = types.SimpleNamespace(
        get_vocab=VOCABULARY.copy, eos_token_id=0, all_special_ids=[0]
    )
    return (
        ToolCompiler(tokenizer, len(TEXTS))
        .compile_tool_set(build_tag(f={}), lambda: False)
        .result()
    )


def build_grammar(pattern, is_json):
    tokenizer_info = xgrammar.TokenizerInfo(list(map(expand_markers, TEXTS)), stop_token_ids=[0])
    compiled = xgrammar.GrammarCompiler(tokenizer_info, max_threads=1).compile_regex(pattern)
    content = XgrammarGrammar(len(TEXTS), xgrammar.GrammarMatcher(compiled), compiled)
    tools = compile_tools()
    calls = ToolCallGrammar(tools, allow_padding=False)
    return CallsOrContentGrammar(calls, content, tools.matchers.vocabulary, is_json=is_json)


def encode_texts(texts):
    return list(map(TEXTS.index, texts))


def get_allowed_texts(grammar):
    bitmask = torch.zeros((1, 1), dtype=torch.int32)
    grammar.fill_bitmask(bitmask, 0)
    bits = numpy.unpackbits(bitmask.numpy().view("uint8"), bitorder="little")
    return [text for text, bit in zip(TEXTS, bits, strict=False) if bit]


@pytest.mark.parametrize("whitespace", [[], ["\n"], [" ", "\t", "\r\n", "\n"]])
@pytest.mark.parametrize("opener", ["{", " {", "\n{"])
def test_json_or_call_after_whitespace(whitespace, opener):
    grammar = build_grammar(r"\{\}", is_json=True)
    assert grammar.accept_tokens("", encode_texts(whitespace))
    assert get_allowed_texts(grammar) == ["[S]", "[C]", " ", "\n", "\t", "\r\n", "{", " {", "\n{"]
    assert grammar.accept_tokens("", encode_texts([opener]))
    assert get_allowed_texts(grammar) == ["}"]
    grammar.rollback(1)
    assert grammar.accept_tokens("", encode_texts(["[C]", "functions.f:0"]))


def test_skipped_whitespace_is_limited():
    grammar = build_grammar(r"\{\}", is_json=True)
    assert grammar.accept_tokens("", encode_texts(["\n"] * 16))
    assert get_allowed_texts(grammar) == ["[S]", "[C]", "{", " {", "\n{"]


def test_non_json_format_controls_whitespace():
    grammar = build_grammar(r"\t?a", is_json=False)
    assert get_allowed_texts(grammar) == ["[S]", "[C]", "\t", "a"]
    assert grammar.accept_tokens("", encode_texts(["\t"]))
    assert get_allowed_texts(grammar) == ["[S]", "[C]", "a"]


@pytest.mark.parametrize(("pattern", "is_json"), [(r"\{ *\}", True), (r"[ \n]{0,3}a+", False)])
def test_masks_validation_and_rollback_agree(pattern, is_json):
    grammar = build_grammar(pattern, is_json)
    for seed in range(200):
        rng, masks, texts = random.Random(seed), [], []
        while len(texts) < 6 and (not texts or texts[-1] in masks[-1]):
            masks.append(get_allowed_texts(grammar))
            choices = [text for text in masks[-1] if text != EOS]
            texts.append(rng.choice(choices if choices and rng.random() < 0.8 else TEXTS[1:]))
            assert grammar.accept_tokens("", encode_texts(texts[-1:])) == (texts[-1] in masks[-1])
        valid_count = len(texts) - (texts[-1] not in masks[-1])
        for index in reversed(range(valid_count)):
            grammar.rollback(1)
            assert get_allowed_texts(grammar) == masks[index]
            valid_ids = grammar.validate_tokens(encode_texts(texts[index:]))
            assert valid_ids == encode_texts(texts[index:valid_count])
