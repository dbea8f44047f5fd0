"""Test the `kpatch.testing` helpers that run a patch on source snippets."""

import pytest

from kpatch import Drift
from kpatch.testing import edit_snippet, plan_snippets


def delete_ready_assertion(module):
    module.function("Engine.step").statement("assert ...", containing="self.ready").delete()


def test_edit_snippet_returns_edited_source():
    before = """
        class Engine:
            def step(self):
                assert self.ready
                assert self.alive
    """
    assert edit_snippet(before, delete_ready_assertion) == (
        "class Engine:\n    def step(self):\n        assert self.alive\n"
    )


def test_edit_snippet_keeps_existing_edit():
    assert edit_snippet("import os\n", lambda m: m.ensure_import("import os")) == "import os\n"


def test_edit_snippet_raises_drift():
    with pytest.raises(Drift, match=r"expected function Engine\.step"):
        edit_snippet("class Engine: ...\n", delete_ready_assertion)
    with pytest.raises(Drift, match="`os` is read, but not bound"):
        edit_snippet("x = 1\n", lambda module: module.append("os.sync()"))


def test_plan_snippets_runs_built_in_patch():
    path = "model_executor/models/deepseek_v2.py"
    source = 'import torch\ntopk_indices_buffer = torch.empty(index_topk, device="cuda")\n'
    planned = plan_snippets("dsa-device", {f"vllm/{path}": source})
    assert (planned.status, planned.files) == ("pending", [path])
    assert "device=current_platform.device_type" in planned.text(path)
