"""Differential tests: kpatch produces the same bytes as `git apply`, and never uses fuzz.

The diffs are random edits of real files, and real changes between releases. Each is applied to its
own base and to other releases.
"""

import random
import re
from collections import Counter

import pytest

from kpatch.environment.wheels import fetch_release
from tests.kpatch.diffs.helpers import apply_in_memory, create_patch, run_command, write_files

RELEASES = ("0.26.0", "0.27.1", "0.28.0")
# Long files with many repeated line sequences, and short files whose ends are often edited.
FILES = (
    *("_custom_ops.py", "model_executor/models/qwen3_5.py", "v1/core/sched/scheduler.py"),
    *("envs.py", "v1/core/sched/utils.py", "exceptions.py", "model_executor/models/registry.py"),
)
TOOLS = (
    "git diff --no-index --no-prefix",
    "git diff --no-index --no-prefix -U1",
    "diff -u",
    "diff -U2 -p",
)
ENCODINGS = (
    *[lambda data: data] * 4,
    lambda data: data.replace(b"\n", b"\r\n"),
    lambda data: data.rstrip(b"\n"),
    lambda data: b"\xef\xbb\xbf" + data,
)
# The suffix is not `.py`, because random edits do not compile and these tests compare only bytes.
PATH = "vllm/file.txt"


def read_source(release, name):
    return (fetch_release(release) / "vllm" / name).read_bytes()


def edit_randomly(data, rng):
    lines = data.splitlines(keepends=True)
    for _ in range(rng.randint(1, 4)):
        index = rng.choice([0, len(lines), *rng.choices(range(len(lines)), k=8)])
        new = [b"    added = %d  \n" % rng.randrange(999), b"\n", rng.choice(lines)]
        lines[index : index + rng.randint(0, 3)] = rng.sample(new, rng.randint(0, 3))
    return b"".join(lines)


def compare_with_git(directory, tool, old, new, targets):
    """Yield, for each of `targets`, a label for how the results of kpatch and git compare."""
    write_files(directory, {f"a/{PATH}": old, f"b/{PATH}": new})
    text = run_command(directory, *tool.split(), f"a/{PATH}", f"b/{PATH}").stdout
    patch = create_patch(directory, text)
    for target in targets:
        write_files(directory, {PATH: target})
        is_accepted_by_git = run_command(directory, "git", "apply", stdin=text).returncode == 0
        result, files = apply_in_memory([patch], {PATH: target})
        git_content = (directory / PATH).read_bytes()
        if target == old:
            assert files[PATH] == new or result.status == "upstream", (text, result.reason)
        if result.status == "pending" and is_accepted_by_git and "already" not in result.reason:
            # git uses the nearest of several matches, even outside the class in the hunk heading.
            assert files[PATH] == git_content or (target != old and re.search(rb" @@ \w", text)), (
                text
            )
            yield "same" if files[PATH] == git_content else "matched by heading"
        elif result.status == "pending":
            assert_matches_git(directory, text, target, files[PATH], result.reason)
            yield "kpatch only"
        elif is_accepted_by_git:
            assert result.status == "upstream" or "found several" in result.reason, text
            yield "already applied" if result.status == "upstream" else "ambiguous"
        else:
            yield "neither"


def assert_matches_git(directory, text, target, result, reason):
    """Assert that git gives `result` when it is allowed to move hunks away from the file's ends.

    The check is skipped if some hunks were already applied, because git rejects such a diff.
    """
    if "already" not in reason:
        write_files(directory, {PATH: target})
        assert (
            run_command(directory, "git", "apply", "--unidiff-zero", stdin=text).returncode == 0
        ), text
        assert (directory / PATH).read_bytes() == result, text


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.long
def test_random_edits_match_git(tmp_path, seed):
    rng, outcomes = random.Random(seed), Counter()
    for _ in range(40):
        name, encode = rng.choice(FILES), rng.choice(ENCODINGS)
        targets = [encode(read_source(release, name)) for release in RELEASES]
        new = encode(edit_randomly(read_source(RELEASES[1], name), rng))
        if new != targets[1]:
            outcomes.update(compare_with_git(tmp_path, rng.choice(TOOLS), targets[1], new, targets))
    assert outcomes["matched by heading"] <= 1, outcomes
    assert outcomes["same"] > 0.7 * outcomes.total(), outcomes
    assert outcomes["ambiguous"] + outcomes["already applied"] < 0.1 * outcomes["same"], outcomes


@pytest.mark.parametrize("name", FILES[:4])
def test_release_diff_matches_git(tmp_path, name):
    old, new = read_source("0.19.1", name), read_source("0.28.0", name)
    for tool in TOOLS:
        assert list(compare_with_git(tmp_path, tool, old, new, [old])) == ["same"]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (b"a\nb\n", b"a\r\nb\r\n"),
        (b"a\r\nb\nc\n", b"a\r\nb\nx\nc\n"),
        (b"\xef\xbb\xbfa\nb\n", b"a\nb\n"),
        (b"a\n", b"b\n"),
        (b"a\n", b""),
        (b"", b"a\r\n"),
        (b"a\n\x0c\nb\n", b"a\n\x0c\n\xe9 \r x\nb"),
        (b"-- a\n++ b\n", b"++ a\n++ b\n@@ -1 +1 @@\n"),
    ],
)
def test_unusual_content_matches_git(tmp_path, old, new):
    for tool in TOOLS:
        assert list(compare_with_git(tmp_path, tool, old, new, [old])) == ["same"]
