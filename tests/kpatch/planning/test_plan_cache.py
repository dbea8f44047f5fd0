"""Tests for the cache of plans: an unchanged run uses it, and no change leaves it stale."""

import pytest

from kpatch.planning import plan_cache
from tests.kpatch.helpers import (
    EDITED_PATH,
    MOVED_PATH,
    add_transformers,
    make_append_diff,
    make_diff,
    make_prepend_diff,
    read_stock_file,
    run_cli,
    run_cli_json,
    snapshot_directory,
    write_patches,
)
from tests.support import replace_file


@pytest.fixture
def options(minimal_install, tmp_path):
    files = {
        "bare.patch": make_prepend_diff(MOVED_PATH, "# top").replace("/vllm/utils/", "/"),
        "edit.patch": make_append_diff(EDITED_PATH, "VALUE = 'é'"),
        "other.patch": make_diff("new.py", "", "NEW = 1\n").replace("/vllm/", "/transformers/"),
    }
    write_patches(tmp_path / "p", files)
    return ["--path", minimal_install, "--no-builtin", "--patches", tmp_path / "p"]


@pytest.fixture
def plans(tmp_path, monkeypatch):
    """The plans that were made for the cache, which starts empty. Request this fixture last."""
    monkeypatch.setattr(plan_cache, "get_cache_directory", lambda: tmp_path / "cache")
    made_plans, make_plan = [], plan_cache.make_plan

    def record_plan(*arguments, **keywords):
        made_plans.append(make_plan(*arguments, **keywords))
        return made_plans[-1]

    monkeypatch.setattr(plan_cache, "make_plan", record_plan)
    return made_plans


def get_states(*options):
    patches = run_cli_json("status", *options, expect=None)["patches"]
    return {patch["id"]: patch["status"] for patch in patches}


def test_cached_plan_equals_new_plan(full_install, plans):
    options = ["--path", full_install, "--arch", "gfx942"]
    before = snapshot_directory(full_install)
    assert run_cli("diff", *options).output == run_cli("diff", *options).output
    patches = run_cli_json("status", *options)["patches"]
    (plan,) = plans
    assert [(p["id"], p["status"], p["reason"], tuple(p["files"])) for p in patches] == [
        (r.id, r.status, r.reason, r.files) for r in plan.results.values()
    ]
    assert snapshot_directory(full_install) == before


def test_detects_other_architecture(full_install, plans, monkeypatch):
    options = ["--path", full_install, "--only", "cache-kernels"]
    assert "gfx942" in run_cli("status", *options, "--arch", "gfx942").stdout
    monkeypatch.setenv("PYTORCH_ROCM_ARCH", "gfx950")
    assert "gfx950" in run_cli("status", *options).stdout


def test_detects_changed_sources(options, plans):
    root = options[1]
    expected = {"bare": "pending", "edit": "pending", "other": "inapplicable"}
    assert get_states(*options) == get_states(*options) == expected
    assert len(plans) == 1
    add_transformers(root)
    assert get_states(*options) == (expected := expected | {"other": "pending"})
    replace_file(root / "vllm" / EDITED_PATH, read_stock_file(EDITED_PATH) + "VALUE = 'é'\n")
    assert get_states(*options) == (expected := expected | {"edit": "upstream"})
    (root / "vllm/second").mkdir()
    replace_file(root / "vllm/second/counter.py", read_stock_file(MOVED_PATH))
    assert get_states(*options) == get_states(*options) == expected | {"bare": "drift"}
    assert len(plans) == 4


def test_detects_changed_patches_and_options(options, plans, monkeypatch):
    assert get_states(*options)["edit"] == "pending"
    assert "edit" not in get_states(*options, "--skip", "edit")
    replace_file(options[-1] / "edit.patch", make_diff(EDITED_PATH, "A = 1\n", "A = 2\n"))
    assert get_states(*options)["edit"] == "drift"
    get_states(*options, "--allow-partial")
    monkeypatch.setattr(plan_cache, "compute_kpatch_digest", lambda: "another version")
    get_states(*options)
    assert len(plans) == 5


def test_compares_cached_plan_with_install(options, plans):
    get_states(*options)
    run_cli("apply", *options, "--only", "edit")
    assert get_states(*options) == {"bare": "pending", "edit": "applied", "other": "inapplicable"}
    replace_file(options[1] / "vllm" / EDITED_PATH, "MANUAL = 1\n")
    assert get_states(*options)["edit"] == "drift"
    assert len(plans) == 1


def test_runs_user_module_every_time(minimal_install, tmp_path, plans, monkeypatch):
    code = "import os\ndef edit(tree):\n    tree.add(os.environ['FILE_NAME'], 'text')\n"
    options = ["--path", minimal_install, *write_patches(tmp_path / "p", {"a.py": code})]
    for name in ("first.txt", "second.txt"):
        monkeypatch.setenv("FILE_NAME", name)
        assert run_cli_json("status", *options)["patches"][0]["files"] == [f"vllm/{name}"]


@pytest.mark.parametrize("replacement", [b"", b"applied"])
def test_replaces_corrupt_entry(options, plans, tmp_path, replacement):
    expected = get_states(*options)
    (entry,) = (tmp_path / "cache/plans").iterdir()
    entry.write_bytes(replacement and entry.read_bytes().replace(b"pending", replacement))
    assert get_states(*options) == get_states(*options) == expected
    assert len(plans) == 2


def test_works_without_cache_directory(options, plans, tmp_path):
    (tmp_path / "cache").write_text("")
    assert get_states(*options)["edit"] == get_states(*options)["edit"] == "pending"


def test_ignores_outdated_read_only_entry(options, plans, monkeypatch):
    def refuse_unlink(path):
        raise PermissionError(path)

    get_states(*options)
    replace_file(options[1] / "vllm" / EDITED_PATH, "OTHER = 1\n")
    monkeypatch.setattr("pathlib.Path.unlink", refuse_unlink)
    assert get_states(*options)["edit"] == "drift"


def test_limits_entry_count(options, plans, tmp_path, monkeypatch):
    monkeypatch.setattr(plan_cache, "_MAX_ENTRY_COUNT", 2)
    for patch_id in ("bare", "edit", "other"):
        get_states(*options, "--skip", patch_id)
    assert len(list((tmp_path / "cache/plans").iterdir())) == 2
