"""Run text through the grammar of a tool call as the engine does, without a server."""

import bootstrap

# isort: split
import functools
import json
import random
import types

import numpy
import torch
from vllm._kpatch.kimi.runtime.grammar.tools.calls import ToolCallGrammar
from vllm._kpatch.kimi.runtime.grammar.tools.compiler import ToolCompiler
from vllm._kpatch.kimi.runtime.grammar.tools.schema.values import build_argument_grammar
from vllm._kpatch.kimi.runtime.grammar.tools.tag import ToolConstraint, serialize_tag

from patches.kimi.checks.harness.builders import EOS, expand_markers

TOKENIZER = bootstrap.train_test_tokenizer()
VOCABULARY_SIZE = TOKENIZER.get_vocab_size()
_CLOSING_IDS = [
    TOKENIZER.token_to_id(text) for text in (expand_markers("[/C]"), '"', "}", "]", ":", ",")
]


def create_compiler():
    eos = TOKENIZER.token_to_id(EOS)
    tokenizer = types.SimpleNamespace(
        get_vocab=TOKENIZER.get_vocab, eos_token_id=eos, all_special_ids=[eos]
    )
    return ToolCompiler(tokenizer, VOCABULARY_SIZE)


get_shared_compiler = functools.cache(create_compiler)


def build_tag(**schemas):
    return serialize_tag(ToolConstraint(schemas, is_forced=True, is_single=True))


def wrap_in_object(schema):
    return {"properties": {"a": schema}, "required": ["a"], "additionalProperties": False}


def get_unenforced(schema):
    return build_argument_grammar(schema).unenforced


def encode_text(text):
    return TOKENIZER.encode(text, add_special_tokens=False).ids


class CallHarness:
    """The grammar of a call to a tool with `schema`, advanced to the start of the arguments."""

    def __init__(self, schema):
        tools = get_shared_compiler().compile_tool_set(build_tag(f=schema), lambda: False).result()
        self.grammar = ToolCallGrammar(tools, allow_padding=False)
        self._bitmask = torch.zeros((1, -(-VOCABULARY_SIZE // 32)), dtype=torch.int32)
        assert self.grammar.accept_tokens("", encode_text(expand_markers("[C]functions.f:0[A]")))

    def compute_mask(self):
        self.grammar.fill_bitmask(self._bitmask, 0)
        return numpy.unpackbits(self._bitmask.numpy().view("uint8"), bitorder="little")

    def is_accepted(self, arguments):
        """Return whether the grammar accepts `arguments`. The mask must agree at each token."""
        for token in encode_text(arguments + expand_markers("[/C]")):
            is_allowed = bool(self.compute_mask()[token])
            assert self.grammar.accept_tokens("", [token]) == is_allowed
            if not is_allowed:
                return False
        return True

    def sample_arguments(self, seed, max_steps=600):
        """Return arguments made of random allowed tokens, or None if they are incomplete."""
        rng, tokens = random.Random(seed), []
        for _ in range(max_steps):
            allowed = self.compute_mask()
            choices = numpy.flatnonzero(allowed).tolist()
            assert choices, f"no token is allowed after {TOKENIZER.decode(tokens)!r}"
            closing_ids = [token for token in _CLOSING_IDS if allowed[token]]
            token = rng.choice(closing_ids if closing_ids and rng.random() < 0.6 else choices)
            if token == _CLOSING_IDS[0] and closing_ids == [token]:
                return json.loads(TOKENIZER.decode(tokens).strip() or "{}")
            if rng.random() < 0.2:  # accept a draft token and roll it back
                assert self.grammar.accept_tokens("", [rng.choice(choices)])
                self.compute_mask()
                self.grammar.rollback(1)
                assert (self.compute_mask() == allowed).all()
            assert self.grammar.accept_tokens("", [token])
            tokens.append(token)
        return None


def is_value_accepted(schema, value):
    """Return whether the JSON text `value` is accepted as a property with `schema`."""
    return CallHarness(wrap_in_object(schema)).is_accepted(f'{{"a": {value}}}')
