"""Tests for locating hunks whose context is ambiguous or missing, and for the diff header."""

from pathlib import Path

import pytest

from kpatch.api.patch import Patch
from kpatch.diffs.header import BaseRelease
from kpatch.diffs.parser import read_diff
from tests.kpatch.diffs.helpers import apply_in_memory, create_patch, run_command, write_files
from tests.kpatch.helpers import (
    EDITED_PATH,
    get_patch_states,
    make_append_diff,
    make_diff,
    read_stock_file,
    run_cli,
    write_patches,
)

PATH = "vllm/twins.py"
BODY = "    def run(self):\n" + "".join(f"        self.a{n} = {n}\n" for n in range(9))
FIXED = BODY.replace("= 4", "= 44")
PADDING = "# pad\n" * 3


def make_two_classes(first, second, top=""):
    return f"{top}class First:\n{first}class Second:\n{second}END = 1\n"


@pytest.fixture
def patch_factory(tmp_path):
    def make_patch(command, old, new, header="", name="fix"):
        write_files(tmp_path, {f"old/{PATH}": old.encode(), f"new/{PATH}": new.encode()})
        text = run_command(tmp_path, *command.split(), f"old/{PATH}", f"new/{PATH}").stdout
        return create_patch(tmp_path, header.encode() + text, name)

    return make_patch


def apply_to_text(patches, text, version="0.19.1"):
    """Return the patched text, or else the state and reason of the last patch."""
    result, files = apply_in_memory(patches, {PATH: text.encode()}, version)
    is_pending = result.status == "pending"
    return files[PATH].decode() if is_pending else f"{result.status}: {result.reason}"


def make_padding_patch():
    def prepend_padding(tree):
        tree.write("twins.py", PADDING.encode() + tree.read_bytes("twins.py"))

    return Patch("padding", Path("padding.py"), prepend_padding, built_in=True)


def test_line_number_selects_among_matches(patch_factory):
    patch = patch_factory("diff -u", make_two_classes(BODY, BODY), make_two_classes(BODY, FIXED))
    assert apply_to_text([patch], make_two_classes(BODY, BODY)) == make_two_classes(BODY, FIXED)
    assert "found several (lines 7, 18)" in apply_to_text(
        [patch], make_two_classes(BODY, BODY, PADDING)
    )
    assert apply_to_text(
        [make_padding_patch(), patch], make_two_classes(BODY, BODY)
    ) == make_two_classes(BODY, FIXED, PADDING)


@pytest.mark.parametrize("command", ["diff -up", "git diff --no-index"])
def test_heading_selects_among_matches(patch_factory, command):
    patch = patch_factory(command, make_two_classes(BODY, BODY), make_two_classes(BODY, FIXED))
    assert apply_to_text([patch], make_two_classes(BODY, BODY, PADDING)) == make_two_classes(
        BODY, FIXED, PADDING
    )
    assert apply_to_text([patch], make_two_classes(FIXED, BODY, PADDING)) == make_two_classes(
        FIXED, FIXED, PADDING
    )
    assert apply_to_text([patch], make_two_classes(BODY, FIXED, PADDING)).startswith("upstream")
    assert "several" in apply_to_text([patch], make_two_classes(BODY, BODY + BODY, PADDING))
    assert "several" in apply_to_text(
        [patch], make_two_classes(BODY, BODY, PADDING).replace("Second", "Second2")
    )
    text_with_wrong_class_at_line = make_two_classes(BODY, BODY, "# pad\n" * 11)
    assert "several" in apply_to_text([patch], text_with_wrong_class_at_line)


def test_heading_matches_changed_signature(patch_factory):
    def make_two_methods(first, second, parameters):
        return make_two_classes(
            first + second.replace("run(self", f"walk({parameters}"), "    pass\n"
        )

    patch = patch_factory(
        "diff -u -F def",
        make_two_methods(BODY, BODY, "self"),
        make_two_methods(BODY, FIXED, "self"),
    )
    actual = apply_to_text([patch], PADDING + make_two_methods(BODY, BODY, "self, more"))
    assert actual == PADDING + make_two_methods(BODY, FIXED, "self, more")


def test_identical_hunks_apply_in_order(patch_factory):
    patch = patch_factory("diff -u", make_two_classes(BODY, BODY), make_two_classes(FIXED, FIXED))
    assert apply_to_text([patch], make_two_classes(BODY, BODY, PADDING)) == make_two_classes(
        FIXED, FIXED, PADDING
    )


ADDED = BODY.replace("= 4\n", "= 4\n        self.more = 1\n")
SHORTER = BODY.replace("        self.a4 = 4\n", "")


@pytest.mark.parametrize("new", [ADDED, FIXED, SHORTER], ids=["added", "changed", "removed"])
def test_zero_context_requires_known_base(patch_factory, new):
    old, expected = make_two_classes(BODY, BODY), make_two_classes(BODY, new)
    unknown = patch_factory("diff -U0", old, expected)
    assert "no context lines" in apply_to_text([unknown], old)
    assert "`Base: VERSION`" in apply_to_text([unknown], old)
    by_hash = patch_factory("git diff --no-index -U0", old, expected)
    by_name = patch_factory("diff -U0", old, expected, "Base: 0.19.1\n")
    for patch in (by_hash, by_name):
        assert apply_to_text([patch], old, "0.19.1+rocm700") == expected
        assert apply_to_text([make_padding_patch(), patch], old) == PADDING + expected
        assert "kpatch rebase" in apply_to_text([patch], PADDING + old, "0.20.0")
        assert not apply_to_text([patch], expected).startswith("class")
    assert apply_to_text([by_hash], expected).startswith("upstream")


def test_zero_context_replaces_unique_lines(patch_factory):
    old, new = make_two_classes(BODY, "    pass\n"), make_two_classes(FIXED, "    pass\n")
    assert apply_to_text([patch_factory("diff -U0", old, new)], PADDING + old) == PADDING + new


def test_zero_context_after_another_diff(patch_factory):
    old = make_two_classes(BODY, BODY)
    first = patch_factory("diff -u", old, PADDING + old, name="first")
    stacked_texts = (PADDING + old, make_two_classes(BODY, ADDED, PADDING))
    declared = patch_factory("diff -U0", *stacked_texts, "Base: 0.19.1\nRequires: first\n")
    assert apply_to_text([first, declared], old) == make_two_classes(BODY, ADDED, PADDING)
    undeclared = patch_factory("diff -U0", *stacked_texts, "Base: 0.19.1\n")
    assert "first shifted the line numbers" in apply_to_text([first, undeclared], old)
    append_patch = patch_factory("diff -u", old, old + PADDING, name="below")
    independent_patch = patch_factory(
        "diff -U0", old, make_two_classes(BODY, ADDED), "Base: 0.19.1\n"
    )
    assert (
        apply_to_text([append_patch, independent_patch], old)
        == make_two_classes(BODY, ADDED) + PADDING
    )


def test_drift_lists_all_failed_hunks(tmp_path):
    old = "".join(f"v{n} = {n}\n" for n in range(60))
    new = old.replace("5\n", "5 + 1\n")
    text = make_diff("a.py", old, new) + make_diff("b.py", old, new) + make_diff("c.py", old, new)
    drifted_content = old.replace("v14 ", "w14 ").replace("v44 ", "w44 ").encode()
    result, _ = apply_in_memory(
        [create_patch(tmp_path, text)], {"vllm/a.py": drifted_content, "vllm/b.py": drifted_content}
    )
    error_messages = [
        message.split(" does not apply to ")[1] for message in result.reason.split("; ")
    ]
    assert error_messages == [
        *(
            f"vllm/{name}: expected 'v{n} = {n}' at line {n + 1}, found 'w{n} = {n}'"
            for name in ("a.py", "b.py")
            for n in (14, 44)
        ),
        "vllm/c.py: the file does not exist",
    ]


@pytest.mark.parametrize(
    ("line", "field", "value"),
    [
        ("Requires: kimi-parsers", "requires", ("kimi-parsers",)),
        ("# requires: one, 02-two.patch, fix-a/fix", "requires", ("one", "02-two", "fix-a/fix")),
        ("Requires: 01-one 02-two\nRequires: three", "requires", ("01-one", "02-two", "three")),
        ("Requires: flashinfer 0.5 or later", "requires", ()),
        ("Requires: torch>=2.5", "requires", ()),
        ("After: one, two", "after", ("one", "two")),
        ("Base: 0.27.1", "base", BaseRelease("vllm", "0.27.1")),
        ("Base: vLLM v0.27.1 (the wheel)", "base", BaseRelease("vllm", "0.27.1")),
        ("    Base: transformers==4.57.1", "base", BaseRelease("transformers", "4.57.1")),
        ("Base: 2fec7f7", "base", None),
        ("Subject: [PATCH] Fix it\nRemove-when: never\n---\n x | 1 +", "why", "Fix it"),
        ("From: A\n <a@example.com>\nSubject: [PATCH] Fix\n it\n\nSo.", "why", "Fix it\n\nSo."),
        ("Subject: [PATCH] =?UTF-8?q?Fix=20?=\n =?UTF-8?q?it=E2=80=A6?=", "why", "Fix it…"),
    ],
)
def test_parses_header_field(tmp_path, line, field, value):
    diff = read_diff(
        tmp_path / "fix.patch", f"{line}\n{make_append_diff(EDITED_PATH, 'A = 1')}".encode()
    )
    assert getattr(diff.header, field) == value


def test_requires_header_selects_and_orders_dependency(minimal_install, tmp_path):
    first = read_stock_file(EDITED_PATH) + "A = 1\n"
    files = {
        "a-top.patch": "Requires: z-base\n\n" + make_diff(EDITED_PATH, first, first + "B = A\n"),
        "z-base.patch": make_append_diff(EDITED_PATH, "A = 1"),
    }
    write_patches(tmp_path / "p", files)
    options = ["--path", minimal_install, "--patches", tmp_path / "p", "--only", "a-top"]
    run_cli("apply", *options)
    assert (minimal_install / "vllm" / EDITED_PATH).read_text() == first + "B = A\n"
    assert get_patch_states(*options) == {"z-base": "applied", "a-top": "applied"}
    run_cli("revert", "--path", minimal_install)
    (tmp_path / "p/z-base.patch").unlink()
    assert (
        "a-top.patch:1: there is no patch `z-base`" in run_cli("apply", *options, expect=2).stderr
    )
