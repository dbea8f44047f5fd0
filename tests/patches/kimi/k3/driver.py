"""Helpers that run K3's parser without vLLM. A NUL in an output is a token boundary."""

import re

from kpatch.patches.kimi.runtime.parsing.k3 import tags
from kpatch.patches.kimi.runtime.parsing.k3.format import get_codec
from kpatch.patches.kimi.runtime.parsing.parts import ParserOptions, merge_deltas
from kpatch.patches.kimi.runtime.parsing.tools import Tool

# As in a real vocabulary, some tokens contain part of a marker together with other text.
MULTI_CHAR_TOKENS = [
    *sorted(tags.CONTROLS),
    " <",
    "><",
    ">.",
    "|>",
    "open",
    "think",
    "call",
    "resp",
    '="',
]
TOKEN_IDS = {text: 0x110000 + number for number, text in enumerate(MULTI_CHAR_TOKENS)}
TOKEN_IDS |= {chr(code): code for code in range(1, 128)}
_TOKEN = re.compile("|".join(map(re.escape, MULTI_CHAR_TOKENS)) + "|[^\0]")
_CONTROL = re.compile("(" + "|".join(map(re.escape, tags.CONTROLS)) + ")")
PROPERTIES = {"n": {"type": "integer"}, "text": {"type": "string"}, "list": {"type": "array"}}
TOOLS = (Tool("write", {"properties": PROPERTIES}), Tool("any"))


class _FakeTokenizer:
    def get_vocab(self):
        return TOKEN_IDS

    def decode(self, ids, **_):
        return "".join(
            MULTI_CHAR_TOKENS[token_id - 0x110000] if token_id >= 0x110000 else chr(token_id)
            for token_id in ids
        )


CODEC = get_codec(_FakeTokenizer())


def tokenize_output(output):
    """Return the (text, id) pair of each token of `output`."""
    texts = [text for segment in _CONTROL.split(output) for text in _TOKEN.findall(segment)]
    return [(text, TOKEN_IDS.get(text) or ord(text)) for text in texts]


def encode_output(output):
    return [token_id for _, token_id in tokenize_output(output)]


def build_steps(output, sizes=(1,), lag=0):
    """Split `output` into (text, ids) steps, whose token counts cycle through `sizes`.

    The text is `lag` characters behind the ids, as it is with stop strings.
    """
    tokens, steps, pending, offset = tokenize_output(output), [], "", 0
    while offset < len(tokens):
        step = tokens[offset : offset + sizes[len(steps) % len(sizes)]]
        offset += len(step)
        pending += "".join(text for text, _ in step)
        emitted_length = max(len(pending) - lag, 0) if offset < len(tokens) else len(pending)
        steps.append((pending[:emitted_length], [token_id for _, token_id in step]))
        pending = pending[emitted_length:]
    return steps


def create_parser(start="reasoning", **options):
    return CODEC.create_parser(ParserOptions(**{"tools": TOOLS, **options}), start)


def parse_steps(steps, finish="stop", **options):
    """Parse `steps`, and return (pairs, whether a call is truncated, repairs).

    Each pair is a delta's kind, or a call's name, and its text.
    """
    parser = create_parser(**options)
    deltas = merge_deltas(
        [*(delta for step in steps for delta in parser.feed(*step)), *parser.finish(finish)]
    )
    calls = [delta for delta in deltas if delta.kind == "call"]
    assert [call.index for call in calls] == list(range(parser.call_count))
    assert len({call.id for call in calls if re.fullmatch(r"call_\w{24}", call.id)}) == len(calls)
    pairs = [(delta.name or delta.kind, delta.text) for delta in deltas]
    return pairs, parser.ends_inside_call, parser.repairs


def parse_output(output, **options):
    """Parse `output` in one step, by token and with a lag, and return the common result."""
    non_streaming = parse_steps(build_steps(output, [10**9]), **options)
    assert parse_steps(build_steps(output), **options) == non_streaming
    assert parse_steps(build_steps(output, [3], lag=40), **options) == non_streaming
    return non_streaming
