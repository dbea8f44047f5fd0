"""Test user patches: Python modules, replacements, entry points, ordering and conflicts."""

import pytest

from kpatch.paths import compute_sha256
from kpatch.testing import plan
from tests.kpatch.helpers import (
    EDITED_PATH,
    MOVED_PATH,
    RELEASE,
    get_patch_states,
    make_append_diff,
    make_diff,
    make_prepend_diff,
    read_stock_file,
    run_cli,
    run_cli_json,
    snapshot_directory,
    write_patches,
)
from tests.support import replace_file, run_kpatch


def make_patch_module(line, header=""):
    return f"{header}\ndef edit(tree):\n    tree.module({EDITED_PATH!r}).append({line!r})\n"


def prepare_replacement(directory, original_hash, extra=""):
    (directory / "files").mkdir(parents=True, exist_ok=True)
    replace_file(directory / "files/new.py", "REPLACED = True\n")
    return (
        f'[[replace]]\npath = "vllm/{EDITED_PATH}"\nwith = "files/new.py"\n'
        f'sha256 = ["{original_hash}"]\n{extra}'
    )


STOCK_HASH = "880ef53c438d9adf5b9ea20bebc13299a5bf4b97a687827a227769f31d69a391"


def test_orders_by_name_unless_declared(minimal_install, tmp_path):
    files = {
        "a.py": make_patch_module("A = 1", "AFTER = ('c',)"),
        "b.py": make_patch_module("B = 1"),
        "c.py": make_patch_module("C = 1"),
    }
    run_cli("apply", "--path", minimal_install, *write_patches(tmp_path / "p", files))
    assert (minimal_install / "vllm" / EDITED_PATH).read_text().split()[-9::3] == ["C", "A", "B"]


def test_applies_and_reverts_with_requirements(minimal_install, tmp_path):
    write_patches(
        tmp_path / "p",
        {
            "a.py": make_patch_module("A = 1", "REQUIRES = ('b',)"),
            "b.py": make_patch_module("B = 1"),
        },
    )
    options = ["--path", minimal_install, "--patches", tmp_path / "p"]
    assert [p["id"] for p in run_cli_json("apply", *options, "--only", "a")["patches"]] == [
        "b",
        "a",
    ]
    stderr = run_cli("revert", *options, "--only", "b").stderr
    assert "a: reverted" in stderr
    assert "b: reverted" in stderr
    assert not (minimal_install / "vllm/_kpatch").exists()
    error_output = run_cli("apply", *options, "--only", "a", "--skip", "b", expect=1).stderr
    assert "requires b, which is left out" in error_output


def test_skip_excludes_dependent_patches(minimal_install, tmp_path):
    files = {
        "a.py": make_patch_module("A = 1", "REQUIRES = ('b',)"),
        "b.py": make_patch_module("B = 1"),
    }
    write_patches(tmp_path / "p", {**files, "c.py": make_patch_module("C = 1")})
    options = ["--path", minimal_install, "--no-builtin", "--patches", tmp_path / "p"]
    stderr = run_cli("apply", *options, "--skip", "b").stderr
    assert "a: inapplicable (requires b, which is left out)" in stderr
    assert get_patch_states(*options, "--only", "a") == {"b": "pending", "a": "pending"}


def test_repeated_add_overwrites_package_marker(minimal_install, tmp_path):
    code = """
        from pathlib import Path
        def edit(tree):
            for _ in range(2):
                tree.install(Path(__file__).with_name("_code.py"), into="mine")
                tree.add("_kpatch/mine/__init__.py", "REAL = 1")
    """
    options = write_patches(tmp_path / "p", {"a.py": code})
    replace_file(tmp_path / "p/_code.py", "")
    run_cli("apply", "--path", minimal_install, *options)
    assert (minimal_install / "vllm/_kpatch/mine/__init__.py").read_text() == "REAL = 1"


def test_module_imports_sibling_helper(minimal_install, tmp_path):
    options = write_patches(
        tmp_path / "p",
        {"a.py": "from ._text import LINE\n" + make_patch_module("x").replace("'x'", "LINE")},
    )
    replace_file(tmp_path / "p/_text.py", "LINE = 'HELPED = 1'\n")
    run_cli("apply", "--path", minimal_install, *options)
    assert "HELPED = 1" in (minimal_install / "vllm" / EDITED_PATH).read_text()


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("x = 1\ndef edit(:\n", "mine.py:2: SyntaxError"),
        (make_patch_module("A = 1", "\n\nimport missing_module"), "mine.py:3: ModuleNotFoundError"),
        (make_patch_module("A = 1", "import sys\nsys.exit(0)"), "mine.py:2: SystemExit"),
        ("x = 1\n", "must define `edit(tree)`"),
        ("def edit(tree):\n    tree.modle('x.py')\n", "mine.py:2: AttributeError"),
        (make_patch_module("def ("), "mine.py:3: ParserSyntaxError"),
        ("def edit(tree):\n    tree.add('../outside.py', '')\n", "mine.py:2: ValueError"),
        *(
            (f"def edit(tree):\n    tree.{first}\n    tree.{second}\n", "mine.py:3: ValueError")
            for first, second in [
                ("add('x.py', 'A = 1')", "add('x.py', 'A = 2')"),
                ("add('x.py', 'A = 1')", "write('x.py', b'A = 2')"),
                ("add('x.so', '')", "add_built('x.so', bytes, recipe='', summary='')"),
                (f"write({EDITED_PATH!r}, b'')", f"delete({EDITED_PATH!r})"),
            ]
        ),
        (make_patch_module("A = 1", "\nAFTER = ('kimi-parser',)"), "mine.py:2: there is no patch"),
        (make_patch_module("A = 1", "AFTER = ('mine',)"), "mine -> mine"),
        (make_patch_module("A = 1", "CHECKS = [1]"), "mine.py:1: CHECKS"),
    ],
)
def test_patch_error_reports_line_number(minimal_install, tmp_path, code, message):
    options = write_patches(tmp_path / "p", {"mine.py": code})
    before = snapshot_directory(minimal_install)
    assert message in run_cli("apply", "--path", minimal_install, *options, expect=2).stderr
    assert snapshot_directory(minimal_install) == before


@pytest.mark.parametrize("names", [["duplicate.py", "duplicate.patch"], ["kimi-parsers.py"]])
def test_rejects_duplicate_ids(minimal_install, tmp_path, names):
    options = write_patches(tmp_path / "p", dict.fromkeys(names, "x"))
    assert (
        "Two patches have the id"
        in run_cli("status", "--path", minimal_install, *options, expect=2).stderr
    )


def make_keyword_patch(value):
    return f"""
        def edit(tree):
            error = tree.module({EDITED_PATH!r}).cls("VLLMValidationError")
            error.call("super().__init__").set_keyword("level", "{value}")
    """


@pytest.mark.parametrize("kind", ["same-lines", "same-change", "replaced", "overwritten"])
def test_conflict_names_both_patches(minimal_install, tmp_path, kind):
    directory = tmp_path / "p"
    files = {
        "same-lines": {
            "first.patch": make_append_diff(EDITED_PATH, "A = 1"),
            "second.patch": make_append_diff(EDITED_PATH, "B = 1"),
        },
        "same-change": {
            "first.patch": make_append_diff(EDITED_PATH, "A = 1"),
            "second.diff": make_append_diff(EDITED_PATH, "A = 1"),
        },
        "replaced": {
            "first.py": make_patch_module("A = 1"),
            "second.toml": prepare_replacement(directory, STOCK_HASH),
        },
        "overwritten": {"first.py": make_keyword_patch(1), "second.py": make_keyword_patch(2)},
    }[kind]
    stderr = run_cli(
        "apply", "--path", minimal_install, *write_patches(directory, files), expect=1
    ).stderr
    assert f"second conflicts with first in vllm/{EDITED_PATH}" in stderr
    assert not (minimal_install / "vllm/_kpatch").exists()


def test_stacked_diffs_do_not_conflict(minimal_install, tmp_path):
    first = read_stock_file(EDITED_PATH) + "A = 1\n"
    files = {
        "1.patch": make_append_diff(EDITED_PATH, "A = 1"),
        "2.patch": make_diff(EDITED_PATH, first, first.replace("A = 1", "A = 2")),
    }
    run_cli("apply", "--path", minimal_install, *write_patches(tmp_path / "p", files))
    assert (minimal_install / "vllm" / EDITED_PATH).read_text().endswith("\nA = 2\n")


def test_replacement_requires_pinned_hash(minimal_install, tmp_path):
    directory = tmp_path / "p"
    newer = read_stock_file(EDITED_PATH) + "NEWER = 1\n"
    fixed = f'upstream-sha256 = "{compute_sha256(b"fixed = 1")}"\n'
    options = [
        "--path",
        minimal_install,
        *write_patches(directory, {"swap.toml": prepare_replacement(directory, STOCK_HASH, fixed)}),
    ]
    run_cli("apply", *options)
    assert (minimal_install / "vllm" / EDITED_PATH).read_text() == "REPLACED = True\n"
    replace_file(directory / "files/new.py", "REPLACED = 2\n")
    assert get_patch_states(*options) == {"swap": "pending"}
    run_cli("revert", *options)
    replace_file(minimal_install / "vllm" / EDITED_PATH, newer)
    assert compute_sha256(newer.encode()) in run_cli("apply", *options, expect=1).stderr
    assert (minimal_install / "vllm" / EDITED_PATH).read_text() == newer
    for text in ("REPLACED = 2\n", "fixed = 1"):
        replace_file(minimal_install / "vllm" / EDITED_PATH, text)
        assert get_patch_states(*options) == {"swap": "upstream"}


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (f'sha256 = ["{STOCK_HASH}"]', "", "not pinned"),
        (STOCK_HASH, "abc", "swap.toml:4: 'abc' is not a SHA-256"),
        ("sha256", "sha-256", "Did you mean `sha256`"),
        ("vllm/", "vllm/../", "swap.toml:2"),
        ("files/new.py", "files/gone.py", "swap.toml:3"),
        ("[[replace]]", "[[replace]", "line 1"),
    ],
)
def test_rejects_invalid_replacement(minimal_install, tmp_path, old, new, message):
    text = prepare_replacement(tmp_path / "p", STOCK_HASH).replace(old, new)
    options = write_patches(tmp_path / "p", {"swap.toml": text})
    assert message in run_cli("apply", "--path", minimal_install, *options, expect=2).stderr


def test_loads_patches_from_entry_points(minimal_install, tmp_path):
    site = tmp_path / "plugins"
    write_patches(
        site / "acme_fixes",
        {"__init__.py": "", "bundled.patch": make_prepend_diff(MOVED_PATH, "# acme")},
    )
    replace_file(site / "acme_single.py", make_patch_module("SINGLE = 1"))
    entry_points = "[kpatch.patches]\nall = acme_fixes\nsingle = acme_single\n"
    metadata = {"METADATA": "Name: acme\nVersion: 1\n", "entry_points.txt": entry_points}
    write_patches(site / "acme-1.dist-info", metadata)
    arguments = ["apply", "--path", minimal_install, "--only", "bundled", "--only", "single"]
    assert run_kpatch(*arguments, env={"PYTHONPATH": str(site)}).returncode == 0
    assert "# acme" in (minimal_install / "vllm" / MOVED_PATH).read_text()
    assert "SINGLE = 1" in (minimal_install / "vllm" / EDITED_PATH).read_text()
    (site / "acme_single.py").unlink()
    assert "`single` is broken" in run_kpatch(*arguments, env={"PYTHONPATH": str(site)}).stderr


def test_warns_about_wrong_diff_suffix(minimal_install, tmp_path):
    options = write_patches(tmp_path / "p", {"a.py": make_patch_module("A = 1")})
    replace_file(tmp_path / "p/fix.patch.txt", make_append_diff(MOVED_PATH, "B = 1"))
    assert (
        "fix.patch.txt is not used" in run_cli("status", "--path", minimal_install, *options).stderr
    )


def test_explain_reads_metadata_of_all_kinds(tmp_path):
    link = "https://example.invalid/pull/1"
    directory = tmp_path / "p"
    files = {
        "a.py": make_patch_module(
            "A = 1", f'"""Because."""\nUPSTREAM = {link!r}\nREMOVE_WHEN = "Soon."'
        ),
        "b.patch": f"Because.\n{link}\nRemove-when: Soon.\n\n"
        + make_append_diff(EDITED_PATH, "B = 1"),
        "c.toml": f'why = "Because."\nupstream = "{link}"\nremove-when = "Soon."\n'
        + prepare_replacement(directory, STOCK_HASH),
    }
    write_patches(directory, files)
    for patch_id in "abc":
        explanation = run_cli_json("explain", patch_id, "--patches", directory)
        assert (explanation["why"][:8], explanation["upstream"], explanation["remove_when"]) == (
            "Because.",
            link,
            "Soon.",
        )
    assert f"vllm/{EDITED_PATH}" in run_cli("explain", "b", "--patches", directory).stdout


def test_plan_helper_writes_no_files(tmp_path):
    write_patches(tmp_path, {"mine.py": make_patch_module("MINE = 1")})
    planned = plan(tmp_path / "mine.py", RELEASE)
    assert (planned.status, planned.files) == ("pending", [EDITED_PATH])
    assert planned.text(EDITED_PATH).endswith("MINE = 1\n")
    assert "+MINE = 1" in planned.diff
    assert "MINE" not in read_stock_file(EDITED_PATH)


def test_drift_reports_line_in_valid_json(minimal_install, tmp_path):
    code = (
        f"print(1)\ndef edit(tree):\n    print(2)\n    tree.module({EDITED_PATH!r}).cls('Gone')\n"
    )
    options = write_patches(tmp_path / "p", {"mine.py": code})
    (patch,) = run_cli_json("status", "--path", minimal_install, *options, expect=1)["patches"]
    assert patch["reason"].endswith("(at mine.py:4)")
