"""The markers of K2's output format."""

from ..marker_matching import MarkerMatcher

THINK = "<think>"
THINK_END = "</think>"
SECTION = "<|tool_calls_section_begin|>"
SECTION_END = "<|tool_calls_section_end|>"
CALL = "<|tool_call_begin|>"
ARGUMENTS = "<|tool_call_argument_begin|>"
CALL_END = "<|tool_call_end|>"
END_OF_MESSAGE = "<|im_end|>"

THINK_TAGS = frozenset({THINK, THINK_END})
OPENERS = frozenset({SECTION, CALL})
CLOSERS = frozenset({SECTION_END, CALL_END})
MARKERS = THINK_TAGS | OPENERS | CLOSERS | {ARGUMENTS}

# The model sometimes writes the section markers in the singular. These forms have no token.
SINGULAR_MARKERS = {
    "<|tool_call_section_begin|>": SECTION,
    "<|tool_call_section_end|>": SECTION_END,
}
MARKER_LITERALS = MARKERS | SINGULAR_MARKERS.keys()
MATCHER = MarkerMatcher(MARKER_LITERALS)
