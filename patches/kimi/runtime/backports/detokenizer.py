"""Two detokenizer fixes that newer releases include."""

from typing import Any

from kpatch.api.hooks.declared import Call, around

from ..surface.backports import TokenWindow


@around
def select_earliest_stop(search: Call) -> Any:
    """Select the stop string whose match ends first.

    If several stop strings match in one step, older releases select the first in the request.
    """
    if (match := search()) is None or len(search["stop"]) == 1:
        return match

    def get_match_end(text: str) -> tuple[bool, int]:
        start = search["output_text"].find(text, 1 - search["new_char_count"] - len(text))
        return start < 0, start + len(text)

    return search(stop=[min(search["stop"], key=get_match_end)])


def drop_read_tokens(detokenizer: TokenWindow) -> None:
    """Delete the tokens before `prefix_offset`.

    Older releases copy the token list for every new token, but never read those entries.
    """
    del detokenizer.tokens[: detokenizer.prefix_offset]
    detokenizer.read_offset -= detokenizer.prefix_offset
    detokenizer.prefix_offset = 0
