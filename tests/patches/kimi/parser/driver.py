"""Helpers that run K2's parser without vLLM.

In an output, [S] [/S] [C] [A] [/C] are the section, call and argument markers. A NUL is a token
boundary, so "<\\0think>" is a literal marker in ordinary tokens.
"""

import re

from kpatch.patches.kimi.runtime.parsing.k2 import markers
from kpatch.patches.kimi.runtime.parsing.k2.parser import K2StreamParser
from kpatch.patches.kimi.runtime.parsing.marker_matching import MarkerVocabulary
from kpatch.patches.kimi.runtime.parsing.parts import ParserOptions, merge_deltas
from kpatch.patches.kimi.runtime.parsing.tools import Tool

SHORTHAND = {
    "[S]": markers.SECTION,
    "[/S]": markers.SECTION_END,
    "[C]": markers.CALL,
    "[A]": markers.ARGUMENTS,
    "[/C]": markers.CALL_END,
}
# As in a real vocabulary, some tokens contain part of a marker together with other text.
MULTI_CHAR_TOKENS = [
    *sorted(markers.MARKERS),
    '"<',
    " <",
    "><",
    ">.",
    "</",
    "|>",
    "tool",
    "_call",
    "think",
]
TOKEN_IDS = {text: 0x110000 + number for number, text in enumerate(MULTI_CHAR_TOKENS)}
TOKEN_IDS |= {chr(code): code for code in range(1, 128)}
_TOKEN = re.compile("|".join(map(re.escape, MULTI_CHAR_TOKENS)) + "|[^\0]")


def build_vocabulary(ids):
    return MarkerVocabulary(ids, markers.MARKERS, markers.MATCHER)


VOCABULARY = build_vocabulary(TOKEN_IDS)


def expand_markers(text):
    for shorthand, marker in SHORTHAND.items():
        text = text.replace(shorthand, marker)
    return text


def to_literal(text):
    """Return `text` with token boundaries that force its markers into ordinary tokens."""
    return expand_markers(text).replace("<", "<\0")


def tokenize_output(output):
    """Return the (text, id) pair of each token. A marker token has priority over other tokens."""
    segments = re.split(
        "(" + "|".join(map(re.escape, markers.MARKERS)) + ")", expand_markers(output)
    )
    texts = [text for segment in segments for text in _TOKEN.findall(segment)]
    return [(text, TOKEN_IDS.get(text) or ord(text)) for text in texts]


def build_steps(output, sizes=(1,), lag=0):
    """Split `output` into (text, ids) steps, whose token counts cycle through `sizes`.

    The text is `lag` characters behind the ids, as it is with stop strings.
    """
    tokens, steps, pending = tokenize_output(output), [], ""
    while tokens:
        size = sizes[len(steps) % len(sizes)]
        step, tokens = tokens[:size], tokens[size:]
        pending += "".join(text for text, _ in step)
        emitted_length = max(len(pending) - lag, 0) if tokens else len(pending)
        steps.append((pending[:emitted_length], [token_id for _, token_id in step]))
        pending = pending[emitted_length:]
    return steps


def build_tool(name, *keys, required=(), **schema):
    return Tool(name, {"properties": {key: {} for key in keys}, "required": [*required], **schema})


TOOLS = (
    build_tool("read", "path", required=["path"]),
    build_tool("write", "path", "text", required=["path", "text"]),
    build_tool("fs.list-dir", "directory"),
)


def create_parser(start="content", vocabulary=VOCABULARY, **options):
    return K2StreamParser(ParserOptions(**{"tools": TOOLS, **options}), start, vocabulary)


def feed_output(parser, output):
    return merge_deltas(delta for step in build_steps(output) for delta in parser.feed(*step))


def parse_steps(steps, start="reasoning", finish="stop", **options):
    parser = create_parser(start, **options)
    deltas = [delta for step in steps for delta in parser.feed(*step)]
    return merge_deltas(deltas + parser.finish(finish))


def parse_output(output, start="content", **options):
    """Parse `output` in one step, by token and with a lag, and return the common result.

    The result is a list of pairs: a delta's kind, or a call's id, and its text.
    """
    deltas = parse_steps(build_steps(output, [10**9]), start, **options)
    assert parse_steps(build_steps(output), start, **options) == deltas
    assert parse_steps(build_steps(output, [3], lag=40), start, **options) == deltas
    return [(delta.id or delta.kind, delta.text) for delta in deltas]
