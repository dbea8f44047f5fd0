"""Finds a format's markers in text and in token ids.

The model can write a marker as its own token, or as a *literal*: the same characters in ordinary
tokens. The text is the same in both cases, so only the token ids distinguish them.
"""

import re
from collections.abc import Mapping, Sequence, Set

# The name of a single-byte token in a vocabulary with byte fallback.
_BYTE_TOKEN = re.compile("<0x([0-9A-F]{2})>")


class MarkerMatcher:
    """Finds `literals` in text. Each must start with its only `<` and end with `>`."""

    def __init__(self, literals: Set[str]) -> None:
        self.literals = literals
        self._pattern = re.compile("(" + "|".join(map(re.escape, sorted(literals))) + ")")
        self._prefixes = frozenset(
            literal[:size] for literal in literals for size in range(1, len(literal))
        )

    def split_text(self, text: str) -> tuple[list[str], str]:
        """Split `text` into markers and plain text.

        Return these segments, and the tail of `text` that later text could complete to a marker.
        """
        segments = self._pattern.split(text)
        before, bracket, after = segments[-1].rpartition("<")
        tail = bracket + after
        if tail in self._prefixes:
            segments[-1] = before
        else:
            tail = ""
        return [segment for segment in segments if segment], tail


class MarkerVocabulary:
    """The tokens of a vocabulary that can be part of a marker.

    Markers are ASCII, and every vocabulary uses an ASCII token's text as its name, so no token
    needs to be decoded.
    """

    def __init__(
        self, vocabulary: Mapping[str, int], markers: Set[str], matcher: MarkerMatcher
    ) -> None:
        self._markers, self._matcher = markers, matcher
        self._marker_ids = frozenset(
            vocabulary[marker] for marker in markers if marker in vocabulary
        )
        self.missing_markers = frozenset(marker for marker in markers if marker not in vocabulary)
        substrings = {
            literal[start:end]
            for literal in matcher.literals
            for end in range(len(literal))
            for start in range(end)
        }
        self._fragments = {
            token_id: _decode_token_name(name)
            for name, token_id in vocabulary.items()
            if name in substrings or "<" in name or ">" in name
        }
        # A marker can start only in one of these tokens.
        self.prefix_token_ids = frozenset(
            token_id for token_id, text in self._fragments.items() if self._can_begin_marker(text)
        )

    def find_markers(self, ids: Sequence[int], tail: str) -> tuple[list[tuple[str, bool]], str]:
        """Find the markers in `ids`, which continue the incomplete marker text `tail`.

        Return a list of (marker, whether it was written as its own token), and the new tail.
        """
        markers = []
        for token_id in ids:
            if tail or token_id in self.prefix_token_ids:
                segments, tail = self._matcher.split_text(tail + self._fragments.get(token_id, " "))
                markers += [
                    (segment, token_id in self._marker_ids)
                    for segment in segments
                    if segment in self._markers
                ]
        return markers, tail

    def _can_begin_marker(self, text: str) -> bool:
        segments, tail = self._matcher.split_text(text)
        return bool(tail) or not self._matcher.literals.isdisjoint(segments)


def _decode_token_name(name: str) -> str:
    byte = _BYTE_TOKEN.fullmatch(name)
    return chr(int(byte[1], 16)) if byte else name
