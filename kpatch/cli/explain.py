"""The `kpatch explain` command."""

from typing import Any

import click

from kpatch.api.hooks import Hook
from kpatch.cli.shared import terminal
from kpatch.cli.shared.options import (
    build_catalog,
    build_config,
    catalog_options,
    complete_patch_id,
    format_examples,
)

_JSON_KEYS = ("id", "why", "edits", "upstream", "remove_when", "requires")


@click.command(epilog=format_examples("explain kimi-parsers", "explain my-fix --patches fixes"))
@click.argument("patch_id", metavar="ID", shell_complete=complete_patch_id)
@catalog_options
def run_command(patch_id: str, as_json: bool, **options: Any) -> None:
    """Show why a patch exists, what it edits, and when it can be removed."""
    catalog = build_catalog(build_config(options))
    catalog.check_known_ids([patch_id])
    patch = catalog.load_patch(patch_id)
    if as_json:
        metadata = {key: getattr(patch, key) for key in _JSON_KEYS}
        hooks = [hook.to_json() for hook in patch.hooks]
        terminal.print_json({**metadata, "path": str(patch.path), "hooks": hooks})
        return
    rows = [
        ("Edits:", patch.edits),
        ("Upstream:", patch.upstream),
        ("Remove when:", patch.remove_when),
        ("Requires:", ", ".join(patch.requires)),
        ("Defined in:", str(patch.path)),
    ]
    terminal.print_paragraphs(f"{patch.id}: {patch.why or 'its file gives no reason.'}\n")
    terminal.print_table([(label, text) for label, text in rows if text])
    for hook in patch.hooks:
        _print_hook(hook)


def _print_hook(hook: Hook) -> None:
    kind = " (only for speed)" * hook.speed_only + " (only on past releases)" * hook.backport
    terminal.print_paragraphs(f"\nHook {hook.name}{kind}: {hook.why}")
    rows: list[tuple[str, str]] = []
    for shape in hook.shapes:
        rows.append(("  Or in:" if rows else "  In:", shape.place))
        for edit in shape.edits:
            texts = (" ".join(text.split()) for text in vars(edit).values() if type(text) is str)
            rows.append((f"    {type(edit).__name__}", "  ->  ".join(filter(None, texts))))
    terminal.print_table([*rows, ("  Remove when:", hook.remove_when)])
