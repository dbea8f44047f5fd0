"""Replace functions with empty stubs before parsing, which is the slowest part of the analysis."""

import re
from collections.abc import Collection

# Matches a `def` and each following line that is indented further, is blank, is a comment, or
# closes the signature.
_FUNCTION = re.compile(
    rb"^([ \t]*)(?:async )?def (\w+).*\n(?:(?:\1[ \t)].*|[ \t]*(?:#.*|\r)?)\n)*", re.MULTILINE
)


def find_functions(source: bytes) -> set[bytes]:
    """Return the source code of each outermost function.

    A multi-line string can cause a wrong match, so the caller must handle a syntax error after
    stubbing.
    """
    functions = (match[0] for match in _FUNCTION.finditer(source))
    return {code for code in functions if not (code.count(b'"""') % 2 or code.count(b"'''") % 2)}


def filter_by_names(names: Collection[str], functions: Collection[bytes]) -> set[bytes]:
    """Return the `functions` that contain one of `names` as a whole word."""
    words = {name.encode() for name in names}
    should_prefilter = (
        len(words) < 20
    )  # For a few names, a substring search is faster than splitting every function into words.
    candidates = (
        code for code in functions if not should_prefilter or any(word in code for word in words)
    )
    return {
        code for code in candidates if not words.isdisjoint(re.findall(rb"[\w\x80-\xff]+", code))
    }


def stub_functions(functions: Collection[bytes], source: bytes) -> bytes:
    """Return `source` with `functions` emptied. Function names and line numbers are preserved."""

    def build_stub(match: re.Match[bytes]) -> bytes:
        if match[0] not in functions:
            return match[0]
        return b"%sdef %s(): pass%s" % (match[1], match[2], b"\n" * len(match[0].splitlines()))

    return _FUNCTION.sub(build_stub, source) if functions else source
