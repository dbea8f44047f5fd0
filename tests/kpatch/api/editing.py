"""Helpers that run an edit on a source snippet."""

from pathlib import Path

import libcst as cst

from kpatch.api.nodes import Module
from kpatch.api.parsed_module import ParsedModule
from kpatch.api.patch import Patch
from kpatch.planning.planner import make_plan
from kpatch.planning.sources import InMemorySources


def apply_edit(source, edit):
    """Return `source` after `edit`. The planner is bypassed, so names may be unbound."""
    document = ParsedModule("vllm/m.py", cst.parse_module(source))
    edit(Module(document))
    return document.apply_edits().code


def plan_edit(source, edit):
    """Plan `edit` on `source` as the file vllm/m.py, and return the patch's result."""
    patch = Patch("example", Path("example.py"), lambda tree: edit(tree.module("m.py")))
    return make_plan([patch], InMemorySources({"vllm/m.py": source.encode()})).results["example"]
