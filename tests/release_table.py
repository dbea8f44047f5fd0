"""Read and update the column of docs/patches.md that lists the releases that need each patch.

Run this module to regenerate the column.
"""

import re

from kpatch.discovery.catalog import Catalog
from kpatch.discovery.selection import Selection
from kpatch.operations.matrix import build_matrix
from tests.support import OLDER_RELEASES, RELEASES, REPOSITORY

PAGE_PATH = REPOSITORY / "docs/patches.md"
ROW_PATTERN = re.compile(
    r"^(?P<start>\| `(?P<id>[\w-]+)` \|.*\| )(?P<span>[^|]*) \|$", re.MULTILINE
)
LISTED_RELEASES = (*OLDER_RELEASES, *RELEASES)


def get_documented_states(release):
    """Return `{patch id: state}` for `release`, according to the page."""

    def get_state(release_range):
        first, _, last = release_range.partition(" to ")
        if LISTED_RELEASES.index(release) < LISTED_RELEASES.index(first):
            return "inapplicable"
        return (
            "pending"
            if LISTED_RELEASES.index(release) <= LISTED_RELEASES.index(last or first)
            else "upstream"
        )

    return {
        row["id"]: get_state(row["span"]) for row in ROW_PATTERN.finditer(PAGE_PATH.read_text())
    }


def render_page():
    columns = build_matrix(LISTED_RELEASES, Catalog(), Selection(), progress=print)

    def render_row(row):
        pending = [
            column.release for column in columns if column.results[row["id"]].status == "pending"
        ]
        return f"{row['start']}{' to '.join(dict.fromkeys([pending[0], pending[-1]]))} |"

    return ROW_PATTERN.sub(render_row, PAGE_PATH.read_text())


if __name__ == "__main__":
    PAGE_PATH.write_text(render_page())
