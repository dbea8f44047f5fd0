"""Tests for resolving the file names in a diff to installed files."""

import pytest

from kpatch import KpatchError
from kpatch.diffs.parser import read_diff
from kpatch.environment.wheels import fetch_release
from tests.kpatch.diffs.helpers import (
    apply_in_memory,
    create_patch,
    run_command,
    run_git,
    write_files,
)
from tests.kpatch.helpers import RELEASE, get_patch_states, run_cli, write_patches

UTILS_PATH, MODEL_PATH = "vllm/v1/core/sched/utils.py", "vllm/model_executor/models/qwen3_5.py"
SERVE_PATH, DELETED_PATH = "vllm/benchmarks/serve.py", "vllm/v1/core/sched/interface.py"
ADDED_PATH = "vllm/v1/core/fair/queue.py"
MHA_PATH, CACHE_PATH = "aiter/ops/mha.py", "transformers/cache_utils.py"


@pytest.fixture(scope="module")
def site_files():
    """Real vLLM files, every other file with the same names, and two small other packages."""
    root = fetch_release(RELEASE)
    names = ("utils.py", "qwen3_5.py", "serve.py", "interface.py", "envs.py")
    paths = [path for path in root.glob("vllm/**/*.py") if path.name in names]
    files = {str(path.relative_to(root)): path.read_bytes() for path in paths}
    return {**files, MHA_PATH: b"import torch\n", CACHE_PATH: b"import os\n"}


def apply_edit(data):
    return data.replace(b"\nfrom ", b"\nimport this\nfrom ", 1) + b"END = 1\n"


@pytest.mark.parametrize("tool", ["diff -u", "git diff --no-index"])
@pytest.mark.parametrize(
    ("path", "old", "new"),
    [
        (UTILS_PATH, f"old/{UTILS_PATH}", f"new/{UTILS_PATH}"),
        (UTILS_PATH, f"vllm.orig/{UTILS_PATH}", f"vllm/{UTILS_PATH}"),
        (UTILS_PATH, "before/v1/core/sched/utils.py", "after/v1/core/sched/utils.py"),
        (UTILS_PATH, "v1/core/sched/utils.py.orig", "v1/core/sched/utils.py"),
        (UTILS_PATH, "sched/utils.py", "sched/utils_fixed.py"),
        (UTILS_PATH, "utils.py.bak", "utils.py"),
        (UTILS_PATH, f"venv/lib/python3.12/site-packages/{UTILS_PATH}", "mine/utils.py"),
        (MODEL_PATH, "qwen3_5.py", "patched.py"),
        (MODEL_PATH, "tmp/qwen3_5.py", "work/qwen3_5.py"),
        (MHA_PATH, "aiter.orig/ops/mha.py", MHA_PATH),
        (CACHE_PATH, f"one/src/{CACHE_PATH}", f"two/src/{CACHE_PATH}"),
    ],
)
def test_resolves_two_file_comparison(site_files, tmp_path, tool, path, old, new):
    write_files(tmp_path, {old: site_files[path], new: apply_edit(site_files[path])})
    patch = create_patch(tmp_path, run_command(tmp_path, *tool.split(), old, new).stdout)
    expected = {**site_files, path: apply_edit(site_files[path])}
    assert apply_in_memory([patch], site_files)[1] == expected
    assert apply_in_memory([patch], expected)[0].status == "upstream"


@pytest.fixture
def make_file_diff(site_files, tmp_path):
    """A function that returns a diff of one file, with the given names in its header."""

    def make_diff(path, old, new=None):
        write_files(tmp_path, {"old": site_files[path], "new": apply_edit(site_files[path])})
        text = run_command(
            tmp_path, "diff", "-u", "--label", old, "--label", new or old, "old", "new"
        )
        return text.stdout

    return make_diff


@pytest.mark.parametrize(
    ("path", "name"),
    [
        (UTILS_PATH, "a/v1/core/sched/utils.py"),
        (UTILS_PATH, "v1/core/sched/utils.py"),
        (UTILS_PATH, "utils.py"),
        (UTILS_PATH, f"/opt/vllm/{UTILS_PATH}"),
        (UTILS_PATH, f"/home/triton/{UTILS_PATH}"),
        (UTILS_PATH, f"../stock/{UTILS_PATH}"),
        (UTILS_PATH, f"a/usr/local/lib/python3.12/dist-packages/{UTILS_PATH}"),
        (UTILS_PATH, UTILS_PATH.replace("/", "\\")),
        (MODEL_PATH, "qwen3_5.py"),
        (MODEL_PATH, "a/models/qwen3_5.py"),
        (MODEL_PATH, "/tmp/qwen3_5.py"),
        (SERVE_PATH, "a/benchmarks/serve.py"),
        ("vllm/envs.py", "a/envs.py"),
        (MHA_PATH, f"a/{MHA_PATH}"),
        (MHA_PATH, f"/app/aiter/{MHA_PATH}"),
        (CACHE_PATH, f"a/src/{CACHE_PATH}"),
    ],
)
def test_resolves_single_name(site_files, tmp_path, make_file_diff, path, name):
    _, files = apply_in_memory([create_patch(tmp_path, make_file_diff(path, name))], site_files)
    assert files == {**site_files, path: apply_edit(site_files[path])}


@pytest.mark.parametrize(
    ("directory", "command"),
    [
        (".", "diff -ruN old new"),
        (".", "diff -ruN old/vllm new/vllm"),
        (".", "git diff --no-index old new"),
        (".", "git diff --no-index old/vllm/v1 new/vllm/v1"),
        ("new", "git diff --cached"),
        ("new", "git diff --cached --relative=vllm"),
        ("new", "git diff --cached --relative=vllm/v1/core"),
        ("new", "git diff --cached --relative=vllm --no-prefix"),
        ("new", "git diff --cached --src-prefix=stock/ --dst-prefix=ours/"),
        ("new", "git -c diff.mnemonicPrefix diff --cached"),
    ],
)
def test_infers_root_for_new_deleted_and_renamed_files(site_files, tmp_path, directory, command):
    renamed_path = "vllm/v1/core/fair/interface.py"
    stock = {path: site_files[path] for path in (UTILS_PATH, DELETED_PATH)}
    edited_files = {
        UTILS_PATH: apply_edit(site_files[UTILS_PATH]),
        DELETED_PATH: None,
        renamed_path: site_files[DELETED_PATH],
        ADDED_PATH: b"NEW = 1\n",
    }
    write_files(tmp_path / "old", stock)
    write_files(tmp_path / "new", stock)
    if directory == "new":
        for step in ("init -q", "add -A", "commit -qm Stock"):
            run_git(tmp_path / "new", *step.split())
    write_files(tmp_path / "new", edited_files)
    if directory == "new":
        run_git(tmp_path / "new", "add", "-A")
    patch = create_patch(tmp_path, run_command(tmp_path / directory, *command.split()).stdout)
    expected = {path: data for path, data in {**site_files, **edited_files}.items() if data}
    assert apply_in_memory([patch], site_files)[1] == expected
    assert apply_in_memory([patch], expected)[0].status == "upstream"


@pytest.mark.parametrize(
    ("name", "path"),
    [("vllm/new.py",) * 2, ("v1/new.py", "vllm/v1/new.py"), ("aiter/configs/new.csv",) * 2],
)
def test_creates_file_without_dev_null(site_files, tmp_path, name, path):
    patch = create_patch(tmp_path, f"--- a/{name}\n+++ b/{name}\n@@ -0,0 +1 @@\n+x = 1\n")
    assert apply_in_memory([patch], site_files)[1] == {**site_files, path: b"x = 1\n"}
    assert apply_in_memory([patch], {**site_files, path: b"x = 1\n"})[0].status == "upstream"
    assert apply_in_memory([patch], {**site_files, path: b"y = 2\n"})[0].status == "drift"


def test_ambiguous_bare_name_lists_candidates(site_files, tmp_path, make_file_diff):
    patch = create_patch(tmp_path, make_file_diff(UTILS_PATH, "utils.py"))
    duplicate_path = "vllm/v1/twin/utils.py"
    result, _ = apply_in_memory([patch], {**site_files, duplicate_path: site_files[UTILS_PATH]})
    assert result.status == "drift"
    assert f"found several: {UTILS_PATH}, {duplicate_path};" in result.reason
    result, _ = apply_in_memory([patch], {UTILS_PATH: b"", duplicate_path: b""})
    assert f"found none among {UTILS_PATH}, {duplicate_path};" in result.reason
    assert (
        "a file named utils.py in vllm/, found none"
        in apply_in_memory([patch], {MODEL_PATH: b""})[0].reason
    )


@pytest.mark.parametrize(
    ("name", "state", "reason"),
    [
        ("a/flashinfer/utils.py", "inapplicable", "flashinfer is not installed"),
        ("a/fla/sched/utils.py", "inapplicable", "fla is not installed"),
        ("a/python/triton/utils.py", "inapplicable", "triton is not installed"),
        ("a/src/acme/utils.py", "inapplicable", "acme is not installed"),
        ("a/acme/fast.py", "inapplicable", "acme is not installed"),
        ("a/include/flashinfer/page.cuh", "inapplicable", "flashinfer is not installed"),
        ("a/aiter/ops/gone.py", "drift", "aiter/ops/gone.py: the file does not exist"),
        ("a/v1/gone.py", "drift", "vllm/v1/gone.py: the file does not exist"),
        ("a/executor/gone.py", "drift", "vllm/executor/gone.py: the file does not exist"),
    ],
)
def test_distinguishes_missing_package_from_missing_file(
    site_files, tmp_path, make_file_diff, name, state, reason
):
    for text in (
        make_file_diff(UTILS_PATH, name),
        make_file_diff(MODEL_PATH, f"a/{MODEL_PATH}") + make_file_diff(UTILS_PATH, name),
    ):
        result, files = apply_in_memory([create_patch(tmp_path, text)], site_files)
        assert (result.status, files) == (state, site_files)
        assert reason in result.reason


@pytest.mark.parametrize(
    "name", ["tests/v1/core/sched/utils.py", f"docs/{UTILS_PATH}", "benchmarks/utils.py"]
)
def test_skips_repository_file_with_same_name(site_files, tmp_path, make_file_diff, name):
    text = make_file_diff(MODEL_PATH, f"a/{MODEL_PATH}") + make_file_diff(UTILS_PATH, f"a/{name}")
    result, files = apply_in_memory([create_patch(tmp_path, text)], site_files)
    assert files == {**site_files, MODEL_PATH: apply_edit(site_files[MODEL_PATH])}
    assert f"skipped {name}" in result.reason


@pytest.mark.parametrize(
    "name", ["setup.py", "csrc/utils.py", "vllm/csrc/a.cu", "requirements/a.txt"]
)
def test_rejects_build_file_section(site_files, tmp_path, make_file_diff, name):
    text = make_file_diff(MODEL_PATH, f"a/{MODEL_PATH}") + make_file_diff(UTILS_PATH, f"a/{name}")
    with pytest.raises(KpatchError, match="cannot take effect"):
        apply_in_memory([create_patch(tmp_path, text)], site_files)


def test_resolves_jit_compiled_sources(site_files, tmp_path, make_file_diff):
    path = "flashinfer/data/include/flashinfer/page.cuh"
    patch = create_patch(tmp_path, make_file_diff(MHA_PATH, "a/include/flashinfer/page.cuh"))
    assert apply_in_memory([patch], {**site_files, path: site_files[MHA_PATH]})[1][
        path
    ] == apply_edit(site_files[MHA_PATH])


def test_base_header_sets_default_package(site_files, tmp_path, make_file_diff):
    patch = create_patch(
        tmp_path, b"Base: aiter 0.1.7\n" + make_file_diff(MHA_PATH, "a/ops/mha.py")
    )
    assert apply_in_memory([patch], site_files)[1] == {
        **site_files,
        MHA_PATH: apply_edit(site_files[MHA_PATH]),
    }
    assert apply_in_memory([patch], {UTILS_PATH: b""})[0].status == "inapplicable"


def test_resolves_bare_name_in_full_release(full_install, site_files, tmp_path, make_file_diff):
    text = make_file_diff(MODEL_PATH, "qwen3_5.py") + make_file_diff(UTILS_PATH, "utils.py")
    options = ["--path", full_install, *write_patches(tmp_path / "p", {"fix.patch": text})]
    run_cli("apply", *options)
    assert [(full_install / path).read_bytes() for path in (MODEL_PATH, UTILS_PATH)] == [
        apply_edit(site_files[path]) for path in (MODEL_PATH, UTILS_PATH)
    ]
    assert get_patch_states(*options) == {"fix": "applied"}


@pytest.mark.parametrize(
    ("preamble", "trailer"),
    [
        ("diff --git a/utils.py b/utils.py\nindex a123456..b123456 100644\n", ""),
        (f"Index: {UTILS_PATH}\n{'=' * 67}\n", "-----------\nNotes\n"),
        ("diff -u one two\n", "-- \n2.39.5\n"),
    ],
)
def test_ignores_extra_headers_and_trailers(
    site_files, tmp_path, make_file_diff, preamble, trailer
):
    section = preamble.encode() + make_file_diff(UTILS_PATH, f"a/{UTILS_PATH}", f"b/{UTILS_PATH}")
    text = b"Why\n\n" + section + trailer.encode()
    assert apply_in_memory([create_patch(tmp_path, text)], site_files)[1] == {
        **site_files,
        UTILS_PATH: apply_edit(site_files[UTILS_PATH]),
    }
    diff = read_diff(tmp_path, text)
    assert "".join(diff.lines[number] for number in diff.changes[0].span) == section.decode()


def test_resolves_name_with_spaces(tmp_path):
    path = "vllm/v1/my notes.txt"
    write_files(tmp_path, {f"old/{path}": b"a\n", f"new/{path}": b"b"})
    for command in ("git diff --no-index --no-prefix old new", "diff -ru old new"):
        text = run_command(tmp_path, *command.split()).stdout.replace(
            b"No newline", b"Kein Umbruch"
        )
        assert apply_in_memory([create_patch(tmp_path, text)], {path: b"a\n"})[1] == {path: b"b"}


def make_new_file_diff(name):
    return f"--- /dev/null\n+++ b/{name}\n@@ -0,0 +1 @@\n+x = 1\n".encode()


@pytest.mark.parametrize("prefix", ["vllm/", "ours/vllm/", "vllm/vllm/", ""])
@pytest.mark.parametrize(
    "relative_path",
    ["tools/helper.py", "tests/x.py", "docs/a/b.txt", "scripts/x.py", ".hidden/x.json"],
)
def test_creates_file_in_tooling_directory(
    site_files, tmp_path, make_file_diff, prefix, relative_path
):
    edit = make_file_diff(UTILS_PATH, f"a/{prefix}{UTILS_PATH.removeprefix('vllm/')}")
    expected = {
        **site_files,
        UTILS_PATH: apply_edit(site_files[UTILS_PATH]),
        f"vllm/{relative_path}": b"x = 1\n",
    }
    for text in (
        make_new_file_diff(prefix + relative_path) + edit,
        edit + make_new_file_diff(prefix + relative_path),
    ):
        assert apply_in_memory([create_patch(tmp_path, text)], site_files)[1] == expected
        assert apply_in_memory([create_patch(tmp_path, text)], expected)[0].status == "upstream"


@pytest.mark.parametrize("path", ["vllm/tools/x.py", "vllm/csrc/x.cu", "aiter/tests/x.py"])
def test_creates_tooling_file_without_other_sections(site_files, tmp_path, path):
    assert apply_in_memory([create_patch(tmp_path, make_new_file_diff(path))], site_files)[1] == {
        **site_files,
        path: b"x = 1\n",
    }


def test_infers_root_of_tooling_file_from_new_files(site_files, tmp_path):
    patch = create_patch(tmp_path, make_new_file_diff("tools/x.py") + make_new_file_diff("v1/x.py"))
    assert apply_in_memory([patch], site_files)[0].files == ("vllm/tools/x.py", "vllm/v1/x.py")


def test_mismatched_tooling_file_is_drift(site_files, tmp_path, make_file_diff):
    helper_path, relative_path = "vllm/tools/helper.py", MODEL_PATH.removeprefix("vllm/")
    package_rooted_diff = make_file_diff(MODEL_PATH, f"a/{MODEL_PATH}") + make_file_diff(
        UTILS_PATH, f"a/{helper_path}"
    )
    assert (
        apply_in_memory([create_patch(tmp_path, package_rooted_diff)], site_files)[0].status
        == "drift"
    )
    package_relative_diff = make_file_diff(MODEL_PATH, f"a/{relative_path}") + make_file_diff(
        UTILS_PATH, "a/tools/helper.py"
    )
    assert (
        apply_in_memory(
            [create_patch(tmp_path, package_relative_diff)], {**site_files, helper_path: b""}
        )[0].status
        == "drift"
    )


def test_skips_tests_of_checkout_named_vllm(site_files, tmp_path, make_file_diff):
    text = make_new_file_diff("vllm/tests/x.py") + make_file_diff(
        MODEL_PATH, f"a/vllm/{MODEL_PATH}"
    )
    result, files = apply_in_memory([create_patch(tmp_path, text)], site_files)
    assert files == {**site_files, MODEL_PATH: apply_edit(site_files[MODEL_PATH])}
    assert "skipped vllm/tests/x.py" in result.reason
