"""Test user-defined hooks with the example from docs/hooks.md, on real and synthetic releases."""

import json
import re

import pytest

from kpatch.testing import plan_snippets
from tests.kpatch.helpers import run_cli
from tests.support import RELEASES, REPOSITORY, copy_release

pytestmark = pytest.mark.quick

PROCESSOR, ENGINE = "vllm/v1/engine/output_processor.py", "vllm/v1/engine/__init__.py"
FILES = {
    PROCESSOR: "class OutputProcessor:\n    def add_request(self, request):\n        pass\n",
    ENGINE: "class EngineCoreRequest:\n    prompt_token_ids: list[int]\n",
}


@pytest.fixture
def patch_path(tmp_path):
    text = (REPOSITORY / "docs/hooks.md").read_text()
    for name, content in re.findall(r"`([\w/.-]+)`:\n\n```\w+\n(.*?)```", text, re.DOTALL):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    return tmp_path / "fixes/log-length.py"


def rename_identifiers(*names):
    name_pattern = re.compile(rf"\b({'|'.join(names)})\b")
    return {path: name_pattern.sub("other", text) for path, text in FILES.items()}


def test_example_applies_to_newest_release(patch_path, tmp_path):
    root = copy_release(RELEASES[-1], tmp_path / "site")
    run_cli("apply", "--path", root, "--patches", patch_path.parent, "--only=log-length")
    assert "lengths.log(request)" in (root / PROCESSOR).read_text()
    assert "vllm._kpatch.declared" in (root / "vllm/_kpatch/_lengths/surface.py").read_text()
    options = ["log-length", "--patches", patch_path.parent]
    assert "lengths.log(request)" in run_cli("explain", *options).stdout
    (hook,) = json.loads(run_cli("explain", *options, "--json").stdout)["hooks"]
    assert hook["shapes"][0]["edits"] == [{"kind": "Prepend", "code": "lengths.log(request)"}]


def test_finds_moved_definition_by_name(patch_path):
    planned = plan_snippets(
        patch_path, {"vllm/a.py": FILES[PROCESSOR], "vllm/b/c.py": FILES[ENGINE]}
    )
    assert "from vllm._kpatch._lengths import log as lengths" in planned.text("a.py")
    saved = json.loads(planned.text("_kpatch/_lengths/surface.json"))
    assert saved == {"Request": "b.c:EngineCoreRequest"}


def test_selects_matching_duplicate_definition(patch_path):
    files = {"vllm/a.py": "class OutputProcessor: ...", "vllm/b.py": FILES[PROCESSOR]}
    assert "b.py" in plan_snippets(patch_path, {**files, ENGINE: FILES[ENGINE]}).files


def test_reports_every_rename_as_drift(patch_path):
    planned = plan_snippets(patch_path, rename_identifiers("request", "prompt_token_ids"))
    assert planned.status == "drift"
    first, second = planned.reason.splitlines()
    assert "`request`" in first
    assert "`self.prompt_token_ids`" in second


@pytest.mark.parametrize("name", ["request", "prompt_token_ids", "add_request"])
def test_speed_only_mismatch_warns(patch_path, name):
    patch_path.write_text(patch_path.read_text().replace("shapes=", "speed_only=True, shapes="))
    planned = plan_snippets(patch_path, rename_identifiers(name))
    assert (planned.status, planned.files) == ("inapplicable", [])
    assert name in planned.warnings[0]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("output_processor:", "output_processor.", "is not a qualified name"),
        ("_lengths.log as", "_lengths.lgo as", "lgo.py"),
    ],
)
def test_reports_invalid_hook(patch_path, tmp_path, old, new, message):
    patch_path.write_text(patch_path.read_text().replace(old, new))
    root = copy_release(RELEASES[-1], tmp_path / "site")
    options = ["--path", root, "--patches", patch_path.parent, "--only=log-length"]
    assert message in run_cli("status", *options, expect=2).stderr
