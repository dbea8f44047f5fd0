"""Test patch selection by directory, id and glob, and with deleted or renamed patch files."""

from itertools import pairwise

import pytest

from kpatch.discovery.catalog import Catalog
from tests.kpatch.helpers import (
    ADDED_PATH,
    EDITED_PATH,
    MOVED_PATH,
    copy_minimal_release,
    get_patch_states,
    make_append_diff,
    make_append_module,
    make_diff,
    make_prepend_diff,
    read_stock_file,
    run_cli,
    run_cli_json,
    snapshot_directory,
    write_patches,
)
from tests.support import replace_file, run_kpatch

BUILT_IN_ID = "aiter-causal"


@pytest.fixture
def patch_directory(tmp_path):
    files = {
        "fix-end.patch": make_append_diff(EDITED_PATH, "END = 1"),
        "fix-top.patch": make_prepend_diff(EDITED_PATH, "# top"),
        "new.patch": make_diff(ADDED_PATH, "", "NEW = 1\n"),
    }
    write_patches(tmp_path / "p", files)
    return tmp_path / "p"


@pytest.fixture
def cli_options(minimal_install, patch_directory):
    return ["--path", minimal_install, "--no-builtin", "--patches", patch_directory]


@pytest.mark.parametrize(
    ("flags", "ids"),
    [
        ("", "fix-end fix-top new"),
        ("--only fix-*", "fix-end fix-top"),
        ("--skip fix-[et]??", "new"),
        ("--only * --skip fix-top", "fix-end new"),
        ("--only fix-top --skip fix-*", "fix-top"),
    ],
)
def test_selects_by_glob(cli_options, flags, ids):
    assert list(get_patch_states(*cli_options, *flags.split())) == ids.split()


@pytest.mark.parametrize("flag", ["--only", "--skip", "--require", "--patches"])
def test_rejects_glob_without_matches(cli_options, flag):
    assert "matches" in run_cli("apply", *cli_options, flag, "zz*", expect=2).stderr


def test_reads_no_builtin_from_config(full_install, patch_directory, monkeypatch):
    replace_file(patch_directory / "kpatch.toml", 'no-builtin = true\npatches = ["fix-*"]\n')
    monkeypatch.chdir(patch_directory)
    assert list(get_patch_states("--path", full_install)) == ["fix-end", "fix-top"]
    assert list(get_patch_states("--path", full_install, "--only", BUILT_IN_ID)) == [BUILT_IN_ID]
    assert list(get_patch_states("--path", full_install, "--builtin", "--only", "aiter-caus*")) == [
        BUILT_IN_ID
    ]
    replace_file(patch_directory / "kpatch.toml", f'require = ["{BUILT_IN_ID}"]\npatches = ["."]\n')
    assert BUILT_IN_ID not in get_patch_states("--path", full_install, "--no-builtin")


def test_no_builtin_preserves_built_in_state(full_install, patch_directory):
    replace_file(
        patch_directory / "on-top.py",
        f"REQUIRES = {BUILT_IN_ID!r}\ndef edit(t):\n    t.add('x.txt', '')\n",
    )
    cli_options = ["--path", full_install, "--no-builtin", "--patches", patch_directory]
    assert get_patch_states(*cli_options)["on-top"] == "inapplicable"
    run_cli("apply", "--path", full_install, "--only", BUILT_IN_ID)
    assert run_cli_json("apply", *cli_options)["removed"] == []
    assert run_cli_json("apply", *cli_options, "--prune")["removed"] == []
    assert run_cli_json("apply", *cli_options, "--prune", "--skip=on-top")["removed"] == [
        BUILT_IN_ID,
        "on-top",
    ]


def test_qualifies_duplicate_stems(minimal_install, tmp_path):
    dependent_module = (
        make_append_module({f"vllm/{MOVED_PATH}": "C = 1"}) + "\n        REQUIRES = ('fix',)\n"
    )
    write_patches(tmp_path / "mods/fix-a", {"fix.patch": make_append_diff(EDITED_PATH, "A = 1")})
    write_patches(
        tmp_path / "mods/fix-b",
        {"fix.patch": make_append_diff(MOVED_PATH, "B = 1"), "c.py": dependent_module},
    )
    replace_file(tmp_path / "mods/README.md", "")
    cli_options = ["--path", minimal_install, "--no-builtin", "--patches"]
    run_cli("apply", *cli_options, tmp_path / "mods/fix-a")
    cli_options.append(tmp_path / "mods/*")
    assert get_patch_states(*cli_options) == {
        "fix-a/fix": "applied",
        "fix-b/fix": "pending",
        "c": "pending",
    }
    assert list(get_patch_states(*cli_options, "--only", "c")) == ["fix-b/fix", "c"]
    assert (
        "`fix-a/fix` or `fix-b/fix`"
        in run_cli("explain", "fix", *cli_options[-2:], expect=2).stderr
    )
    assert run_cli_json("apply", *cli_options)["warnings"] == []


def test_uses_shortest_unique_id_prefix(tmp_path):
    directories = [tmp_path / name / "patches" for name in "ab"]
    for directory in directories:
        write_patches(directory, {"fix.patch": ""})
    assert list(Catalog(directories).sources)[-2:] == ["a/patches/fix", "b/patches/fix"]


@pytest.mark.parametrize("flags", ["--only second", "--skip first"])
def test_reports_unselected_prerequisite(cli_options, patch_directory, flags):
    first = read_stock_file(MOVED_PATH) + "A = 1\n"
    files = {
        "independent.patch": make_prepend_diff(MOVED_PATH, "# top"),
        "first.patch": make_append_diff(MOVED_PATH, "A = 1"),
        "second.patch": make_diff(MOVED_PATH, first, first.replace("A = 1", "A = 2")),
    }
    write_patches(patch_directory, files)
    assert (
        "second: drift: it depends on first, "
        in run_cli("apply", *cli_options, *flags.split(), expect=1).stderr
    )


@pytest.mark.parametrize(
    "script",
    [
        "open(TARGET, 'w').write('x')",
        "def main():\n    open(TARGET, 'w').write('x')\nmain()",
        "def edit(path, text):\n    open(path, 'w').write(text)\nedit(TARGET, 'x')",
        "def edit(path):\n    Path(path).write_text('x')\nfor p in [TARGET]:\n    edit(p)",
        "def edit(tree):\n    pass\nwith open(TARGET, mode='a') as file:\n    file.write('x')",
        "import os\ndef edit(tree):\n    pass\nos.system(f'touch {TARGET}')",
    ],
)
def test_rejects_script_without_running_it(cli_options, patch_directory, tmp_path, script):
    target = tmp_path / "written"
    replace_file(
        patch_directory / "old.py",
        f"from pathlib import Path\nTARGET = {str(target)!r}\n{script}\n",
    )
    for command in (
        ["status", *cli_options],
        ["apply", *cli_options],
        ["explain", "old", *cli_options[-2:]],
    ):
        stderr = run_cli(*command, expect=2).stderr
        assert "kpatch capture NAME --patches DIR --run" in stderr
        assert "--skip old" in stderr
    run_cli("apply", *cli_options, "--skip", "old")
    assert not target.exists()


def test_accepts_file_reads_and_main_block(cli_options, patch_directory):
    code = (
        "SOURCE = open(__file__, 'rb').read()\ndef edit(tree):\n    tree.add('x.txt', SOURCE)\n"
        "if __name__ == '__main__':\n    open('x.txt', 'w').write('')\n"
    )
    replace_file(patch_directory / "mine.py", code)
    assert get_patch_states(*cli_options)["mine"] == "pending"


def test_warns_about_ignored_files(cli_options, patch_directory):
    for name in ("later/deep", "_retired", ".kpatch-rebase"):
        write_patches(
            patch_directory / name, {"more.patch": make_append_diff(MOVED_PATH, "MORE = 1")}
        )
    replace_file(patch_directory / "run.sh", "sed -i s/a/b/ x")
    script, subdirectory = run_cli_json("status", *cli_options)["warnings"]
    assert "run.sh is a script" in script
    assert f"are ignored: {patch_directory}/later/deep/more.patch. " in subdirectory
    assert (
        len(
            run_cli_json("status", *cli_options, "--patches", patch_directory / "later/**")[
                "warnings"
            ]
        )
        == 1
    )


def test_deleted_patch_warns_until_pruned(minimal_install, cli_options, patch_directory):
    before = snapshot_directory(minimal_install)
    run_cli("apply", *cli_options)
    (patch_directory / "fix-end.patch").unlink()
    for command in ("status", "apply"):
        (warning,) = run_cli_json(command, *cli_options)["warnings"]
        assert "fix-end" in warning and "--prune" in warning
    pruned = run_cli_json("apply", *cli_options, "--prune")
    assert (pruned["removed"], pruned["warnings"]) == (["fix-end"], [])
    assert (minimal_install / "vllm" / EDITED_PATH).read_text() == "# top\n" + read_stock_file(
        EDITED_PATH
    )
    assert run_cli_json("apply", *cli_options, "--prune", "--only", "new")["removed"] == ["fix-top"]
    for path in list(patch_directory.iterdir()):
        path.unlink()
    run_cli("apply", *cli_options, "--prune")
    assert snapshot_directory(minimal_install) == before


@pytest.mark.parametrize("extra_change", ["nothing", "a new description", "a new diff"])
@pytest.mark.parametrize("name", ["fix-end", "new"])
def test_renamed_patch_stays_applied(
    minimal_install, cli_options, patch_directory, tmp_path, name, extra_change
):
    run_cli("apply", *cli_options)
    renamed = (patch_directory / f"{name}.patch").rename(patch_directory / "0001.patch")
    if extra_change == "a new description":
        replace_file(renamed, "Why.\n\n" + renamed.read_text())
    elif extra_change == "a new diff":
        write_patches(
            patch_directory,
            {"zz.py": make_append_module({f"vllm/{EDITED_PATH}": "", f"vllm/{ADDED_PATH}": ""})},
        )
    states = get_patch_states(*cli_options)
    assert name not in states
    assert set(states.values()) == {
        "applied",
        "pending" if extra_change == "a new diff" else "applied",
    }
    applied = run_cli_json("apply", *cli_options)
    assert (applied["removed"], applied["warnings"]) == ([], [])
    fresh = copy_minimal_release(tmp_path / "fresh")
    run_cli("apply", *cli_options, "--path", fresh)
    assert snapshot_directory(minimal_install) == snapshot_directory(fresh)


def test_matrix_plans_on_install_originals(minimal_install, cli_options):
    run_cli("apply", *cli_options)
    before = snapshot_directory(minimal_install)
    rows = run_cli(
        "matrix",
        minimal_install,
        minimal_install / "vllm",
        "0.19.1",
        *cli_options[2:],
        "--only=new",
    ).stdout.splitlines()
    assert rows[0].split() == [
        "patch",
        str(minimal_install),
        str(minimal_install / "vllm"),
        "0.19.1",
    ]
    assert rows[1].split() == ["new", *["pending"] * 3]
    assert snapshot_directory(minimal_install) == before
    assert "holds no vLLM" in run_cli("matrix", cli_options[-1], expect=2).stderr


def test_orders_diff_after_requirements(minimal_install, cli_options, patch_directory):
    """`c` has an undeclared dependency on `b`, so it must not be moved before `b`."""
    texts = [
        read_stock_file(MOVED_PATH) + line for line in ("", "X = 'b'\n", "X = 'c'\n", "X = 'a'\n")
    ]
    b, c, a = (make_diff(MOVED_PATH, old, new) for old, new in pairwise(texts))
    write_patches(
        patch_directory, {"a.patch": f"Requires: c\nAfter: gone\n\n{a}", "b.patch": b, "c.patch": c}
    )
    run_cli("apply", *cli_options)
    assert (minimal_install / "vllm" / MOVED_PATH).read_text() == texts[-1]
    imported = run_kpatch("status", *cli_options, env={"PYTHONPROFILEIMPORTTIME": "1"}).stderr
    assert "kpatch.store.install" in imported
    assert "kpatch.planning.planner" not in imported
