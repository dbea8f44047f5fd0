"""Tests of which releases get each backport, because a backport is skipped without warning."""

import pytest

from kpatch.discovery.catalog import Catalog
from kpatch.testing import plan
from tests.support import RELEASES

# Hook name: (text that it adds to vLLM's files, first release, last release).
BACKPORTS = {
    "responses-first-event": ("by_alias=True", "0.18.0", "0.19.1"),
    "one-call-field": ("disable_parallel_tool_use: bool", "0.18.0", "0.27.1"),
    "one-call": ("req.parallel_tool_calls = False", "0.18.0", "0.29.0"),
    "no-guidance": ("kimi_guidance.reject_slow_tokenizer", "0.18.0", "0.31.0"),
    "earliest-stop": ("kimi_backports.select_earliest_stop", "0.18.0", "0.26.0"),
    "short-window": ("kimi_backports.drop_read_tokens", "0.18.0", "0.31.0"),
    "mask-without-backend": ("kimi_backports.BitmaskAllocator", "0.18.0", "0.34.0"),
    "tool-tag-in-responses": ("kimi_tool_tag.is_tool_tag", "0.18.0", "0.23.0"),
    "strict-field": ("strict: bool", "0.18.0", "0.23.0"),
    "strict-in-messages": ("kimi_backports.copy_strict_flags", "0.18.0", "0.23.0"),
    "no-default-level": ("ToolStrictLevelName | None", "0.31.0", "0.32.0"),
    "no-level": ("kimi_backports.NO_LEVEL", "0.31.0", "0.32.0"),
}
BOUNDARY_RELEASES = sorted(
    {*(release for _, *span in BACKPORTS.values() for release in span), RELEASES[-1]}
)


def test_every_backport_is_listed():
    catalog = Catalog()
    hooks = [hook for patch in map(catalog.load_patch, catalog.sources) for hook in patch.hooks]
    assert {hook.name for hook in hooks if hook.backport} == set(BACKPORTS)


@pytest.mark.parametrize("release", BOUNDARY_RELEASES)
def test_backports_apply_to_expected_releases(release):
    files = plan("kimi-strict-tools", release).diff.split("\n+++ ")[1:]
    edits = (lines for lines in map(str.splitlines, files) if "_kpatch/" not in lines[0])
    added_text = "\n".join(line for lines in edits for line in lines if line.startswith("+"))
    applied_hooks = {name for name, (text, *_) in BACKPORTS.items() if text in added_text}
    assert applied_hooks == {
        name for name, (_, first, last) in BACKPORTS.items() if first <= release <= last
    }
