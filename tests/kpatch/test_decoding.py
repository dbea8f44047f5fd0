"""Tests that files are decoded in the same way as by Python, git and installers."""

import csv

import pytest

from kpatch import KpatchError
from kpatch.diffs.file_diffs import build_file_diffs
from kpatch.diffs.writer import FileRevision, format_section
from kpatch.environment.dist_record import format_row, parse_rows
from tests.kpatch.diffs.helpers import apply_in_memory, create_patch
from tests.kpatch.helpers import run_cli, write_patches
from tests.support import replace_file

COPY_PATCH = "def edit(tree):\n    tree.add('copy.txt', tree.read('source.py'))\n"


@pytest.mark.parametrize(
    ("text", "encoding"),
    [("# coding: latin-1\nx = 'é'\n", "latin-1"), ("x = 'é'\r\n", "utf-8-sig")],
)
def test_decodes_source_like_python(minimal_install, tmp_path, text, encoding):
    replace_file(minimal_install / "vllm/source.py", text.encode(encoding))
    run_cli(
        "apply", "--path", minimal_install, *write_patches(tmp_path / "p", {"copy.py": COPY_PATCH})
    )
    assert (minimal_install / "vllm/copy.txt").read_bytes() == text.replace("\r", "").encode()


@pytest.mark.parametrize("data", [b"\xe9\n", b"\n\n\xe9\n", b"# coding: nothing\n"])
def test_undecodable_source_is_drift(minimal_install, tmp_path, data):
    replace_file(minimal_install / "vllm/source.py", data)
    result = run_cli(
        "apply",
        "--path",
        minimal_install,
        *write_patches(tmp_path / "p", {"copy.py": COPY_PATCH}),
        expect=1,
    )
    assert "expected text in vllm/source.py" in result.stderr


def test_latin_1_diff_preserves_bytes(tmp_path):
    before, after = b"# coding: latin-1\nx = '\xe9'\n", b"# coding: latin-1\nx = '\xe9\xe8'\n"
    patch = create_patch(
        tmp_path, format_section(FileRevision.from_contents("vllm/x.py", before, after))
    )
    assert apply_in_memory([patch], {"vllm/x.py": before})[1] == {"vllm/x.py": after}


def test_rejects_truncated_utf_16(tmp_path):
    with pytest.raises(KpatchError, match="may be truncated"):
        create_patch(tmp_path, "--- a/vllm/x.py\n".encode("utf-16-be")[:-1])


@pytest.mark.parametrize("path", ["vllm/x.py", "vllm/E=8,N=1 é.json", 'vllm/"x".py'])
def test_diff_paths_round_trip(tmp_path, path):
    text = format_section(FileRevision.from_contents(path, b"a = 1\n", b"a = 2\n"))
    assert build_file_diffs({path: (b"a = 1\n", b"a = 2\n")})[0][1:4] == (text, 1, 1)
    assert apply_in_memory([create_patch(tmp_path, text)], {path: b"a = 1\n"})[1] == {
        path: b"a = 2\n"
    }


@pytest.mark.parametrize("path", ["vllm/E=8,N=1.json", 'vllm/"x".py', "vllm/a\u2028b.py"])
def test_record_row_round_trips(path):
    row = format_row(path, b"x")
    digest = "sha256=LXEWQrcmsEQBYnyp-6wy9chTD7GQPMTbAiWHF5IaSIE"
    assert next(csv.reader([row])) == [path, digest, "1"]
    assert parse_rows(f"{row}\r\n".encode())[path].matches_content(b"x")
