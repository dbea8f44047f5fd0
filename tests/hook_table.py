"""The generator of docs/hook-reference.md. Run this module to update that page."""

from kpatch.cli.shared.markdown import format_markdown_table
from kpatch.discovery.catalog import Catalog
from tests.support import REPOSITORY

PAGE = REPOSITORY / "docs/hook-reference.md"
INTRODUCTION = """\
# Hook reference

This table lists every [hook](hooks.md) of the built-in patches; `python -m tests.hook_table` generates it.
A "speed" hook only improves performance, and a "past releases" hook is a backport for older vLLM releases.
"""  # noqa: E501
HEADER = ["Patch", "Hook", "Target", "Reason", "Remove when"]


def render_page():
    """Return the page, with one table row per hook, even if several patches share the hook."""
    catalog, rows_by_hook = Catalog(), {}
    for patch in map(catalog.load_patch, sorted(catalog.sources)):
        for hook in patch.hooks:
            suffix = " (speed)" * hook.speed_only + " (past releases)" * hook.backport
            target = hook.shapes[0].place.partition(":")[2]
            row = [[], hook.name + suffix, target, hook.why, hook.remove_when]
            rows_by_hook.setdefault(hook.name, row)[0].append(patch.id)
    rows = ([", ".join(patch_ids), *cells] for patch_ids, *cells in rows_by_hook.values())
    return f"{INTRODUCTION}\n{format_markdown_table([HEADER, *rows])}\n"


if __name__ == "__main__":
    PAGE.write_text(render_page())
