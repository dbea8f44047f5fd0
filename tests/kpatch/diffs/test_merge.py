"""Property tests for the three-way merge and the diff writer, with seeded edits of real files."""

import random
import subprocess

import pytest

from kpatch.diffs.merge import find_conflict_marker, merge_versions
from kpatch.diffs.writer import FileRevision, format_section
from tests.kpatch.stacks.rebase_fixture import CACHE_PATH, read_release_file


def edit_randomly(lines, rng, tag):
    lines = list(lines)
    for number in range(rng.randint(1, 4)):
        index = rng.randrange(len(lines) + 1)
        lines[index : index + rng.randint(0, 2)] = [b"%s %d\n" % (tag, number)] * rng.randint(1, 2)
    return lines


@pytest.mark.parametrize("seed", range(4))
def test_merge_keeps_both_sides_or_marks_conflict(seed):
    rng, base = random.Random(seed), read_release_file(CACHE_PATH).encode().splitlines(True)[:60]
    outcomes = set()
    for _ in range(25):
        ours, theirs = edit_randomly(base, rng, b"ours"), edit_randomly(base, rng, b"theirs")
        content, is_clean = merge_versions(*map(b"".join, (base, ours, theirs)))
        outcomes.add(is_clean)
        assert (find_conflict_marker(content) is None) == is_clean
        lines = content.splitlines(True)
        for side, tag in ((ours, b"ours"), (theirs, b"theirs")):
            assert [line for line in lines if line.startswith(tag)] == [
                line for line in side if line.startswith(tag)
            ]
        if is_clean:
            removed = {line for line in base if line not in ours or line not in theirs}
            assert not removed.intersection(lines)
    assert outcomes == {True, False}


def test_written_diff_applies_with_git(tmp_path):
    rng, base = random.Random(1), read_release_file(CACHE_PATH).encode().splitlines(True)[:30]
    diff, expected = b"", {}
    for number in range(60):
        sides = [b"".join(lines) for lines in (base, edit_randomly(base, rng, b"@@ new"))]
        before, after = (
            rng.choice([side, side, side[:-1], side.replace(b"\n", b"\r\n"), b"", None])
            for side in sides
        )
        path = rng.choice(["{}.py", "a b{}.py", "é{}.py", 'q"{}.py']).format(number)
        if before != after:
            diff += format_section(FileRevision.from_contents(path, before, after))
            expected[path] = after
            if before is not None:
                (tmp_path / path).write_bytes(before)
    subprocess.run(["git", "apply", "--whitespace=nowarn"], input=diff, cwd=tmp_path, check=True)
    assert {file.name: file.read_bytes() for file in tmp_path.iterdir()} == {
        path: content for path, content in expected.items() if content is not None
    }
