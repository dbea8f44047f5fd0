"""Count how many diffs each of four tools moves to the next three releases without manual work.

    .venv/bin/python -m benchmarks.rebase [SEED...]

The corpus is synthetic, because real diffs are third-party code. Each seed generates 55 diffs from
real releases. They edit statements, mostly in functions that upstream changed since the previous
release, because that is where users find bugs. The generator does not read the later releases.
"""

import ast
import difflib
import random
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from kpatch.api.file_content import find_syntax_error
from kpatch.discovery.catalog import Catalog
from kpatch.discovery.selection import Selection
from kpatch.environment.architectures import Architectures
from kpatch.environment.tested_releases import RELEASES
from kpatch.environment.wheels import fetch_release
from kpatch.operations.rebase.run import RebaseContext, rebase_patches
from kpatch.planning.binding_check import find_binding_errors

DIFF_COUNT = 55
DIRECTORIES = ("v1", "entrypoints", "model_executor", "config", "distributed", "tool_parsers")
Files = dict[str, str]
get_release_root = cache(fetch_release)


def read_source(release: str, path: str) -> str | None:
    file = get_release_root(release) / path
    return file.read_text() if file.is_file() else None


@cache
def find_new_lines(previous_release: str, release: str) -> dict[str, set[str]]:
    """Return, for each changed file, the lines of `release` that `previous_release` lacks."""
    root, new_lines = get_release_root(release), {}
    for directory in DIRECTORIES:
        for file in sorted((root / "vllm" / directory).rglob("*.py")):
            path = str(file.relative_to(root))
            if (old_text := read_source(previous_release, path)) and old_text != (
                new_text := file.read_text()
            ):
                new_lines[path] = set(new_text.splitlines()) - set(old_text.splitlines())
    return {path: lines for path, lines in new_lines.items() if lines}


def apply_random_edits(text: str, new_lines: set[str], rng: random.Random) -> str:
    """Return `text` with up to four statements edited, preferring functions with `new_lines`."""
    lines = text.splitlines(True)
    statements, weights = [], []
    for function in ast.walk(ast.parse(text)):
        if isinstance(function, ast.FunctionDef | ast.AsyncFunctionDef):
            body = lines[function.lineno - 1 : function.end_lineno]
            is_recently_changed = any(line.rstrip("\n") in new_lines for line in body)
            for node in ast.walk(function):
                if isinstance(node, ast.Assign | ast.Return):
                    statements.append(node)
                    weights.append(10 if is_recently_changed else 1)
    selected = rng.choices(statements, weights, k=rng.randint(1, 4)) if statements else []
    for node in sorted(set(selected), key=lambda node: -node.lineno):
        span, indent = slice(node.lineno - 1, node.end_lineno), " " * node.col_offset
        guard = f"{indent}if hash(__name__) != {rng.randrange(10**6)}:\n"
        lines[span] = rng.choice(
            [
                [guard, f"{indent}    print('patched')\n", *lines[span]],
                [guard, *(f"    {line}" if line.strip() else line for line in lines[span])],
                [f"{indent}pass  # Dropped: {rng.randrange(10**6)}\n"],
            ]
        )
    if rng.random() < 0.3:
        import_index = next(
            (index for index, line in enumerate(lines) if line.startswith("from vllm")), None
        )
        if import_index is not None:
            lines.insert(import_index, "import os as _team_os\n")
    return "".join(lines)


def is_valid_source(path: str, stock: str, text: str) -> bool:
    """Return whether `text` compiles and has no line that is certain to read an unbound name."""
    data = text.encode()
    is_broken = find_syntax_error(path, data)
    return not (is_broken or find_binding_errors(path, stock.encode(), [data], only_certain=True))


def generate_corpus(seed: int) -> Iterator[tuple[int, Files]]:
    """Yield the index of a release in `RELEASES` and the edited files, for each generated diff."""
    rng, generated_count = random.Random(seed), 0
    while generated_count < DIFF_COUNT:
        release_index = rng.randrange(1, len(RELEASES) - 3)
        new_lines = find_new_lines(RELEASES[release_index - 1], RELEASES[release_index])
        paths = (
            rng.choices(
                list(new_lines),
                list(map(len, new_lines.values())) or None,
                k=rng.choice([1, 1, 2, 3]),
            )
            if new_lines
            else []
        )
        stock = {path: read_source(RELEASES[release_index], path) or "" for path in paths}
        files = {
            path: apply_random_edits(text, new_lines[path], rng) for path, text in stock.items()
        }
        if files and all(
            text != stock[path] and is_valid_source(path, stock[path], text)
            for path, text in files.items()
        ):
            generated_count += 1
            yield release_index, files


def build_diff(release: str, files: Files) -> str:
    sections = (
        difflib.unified_diff(
            (read_source(release, path) or "").splitlines(True),
            text.splitlines(True),
            f"a/{path}",
            f"b/{path}",
        )
        for path, text in files.items()
    )
    return "".join(line for section in sections for line in section)


def apply_with_tool(
    command: list[str], diff: str, release: str, temp_directory: Path
) -> Files | None:
    """Apply `diff` to `release` with `command`. Return the patched files, or None if it fails."""
    tree = temp_directory / "tree"
    shutil.rmtree(tree, ignore_errors=True)
    tree.mkdir()
    paths = [line[6:] for line in diff.splitlines() if line.startswith("+++ b/")]
    for path in paths:
        if (text := read_source(release, path)) is not None:
            (tree / path).parent.mkdir(parents=True, exist_ok=True)
            (tree / path).write_text(text)
    process = subprocess.run(command, input=diff.encode(), cwd=tree, capture_output=True)
    return None if process.returncode else {path: (tree / path).read_text() for path in paths}


def merge_three_way(
    files: Files, old_release: str, new_release: str, temp_directory: Path
) -> Files | None:
    """Merge `files` into `new_release` with `git merge-file`. Return None on a conflict."""
    merged = {}
    for path, ours in files.items():
        if (theirs := read_source(new_release, path)) is None:
            return None
        for name, text in {
            "ours": ours,
            "base": read_source(old_release, path) or "",
            "theirs": theirs,
        }.items():
            (temp_directory / name).write_text(text)
        command = ["git", "merge-file", "-p", "ours", "base", "theirs"]
        process = subprocess.run(command, cwd=temp_directory, capture_output=True, text=True)
        if process.returncode:
            return None
        merged[path] = process.stdout
    return merged


def rebase_with_kpatch(
    diff: str, old_release: str, new_release: str, temp_directory: Path
) -> Files | None:
    """Rebase `diff` with kpatch. Return the patched files, or None if the rebase fails.

    The rebase counts as successful only if `git apply` accepts the diff that kpatch wrote.
    """
    directory = Path(tempfile.mkdtemp(dir=temp_directory))
    (directory / "fix.patch").write_text(diff)
    selection = Selection(only=("fix",))
    request = RebaseContext(
        [directory], lambda: Catalog([directory]), selection, Architectures(), lambda _: None
    )
    result = rebase_patches(
        request, (str(get_release_root(old_release)), str(get_release_root(new_release)))
    )
    if not result.patches[0].is_resolved:
        return None
    text = (directory / "fix.patch").read_text()
    return apply_with_tool(["git", "apply"], text, new_release, temp_directory)


def count_results(seed: int, temp_directory: Path) -> Counter[str]:
    counts = Counter[str]()
    for release_index, files in generate_corpus(seed):
        old_release = RELEASES[release_index]
        diff = build_diff(old_release, files)
        for new_release in RELEASES[release_index + 1 : release_index + 4]:
            rebased = rebase_with_kpatch(diff, old_release, new_release, temp_directory)
            merged = merge_three_way(files, old_release, new_release, temp_directory)
            results = {
                "git apply": apply_with_tool(["git", "apply"], diff, new_release, temp_directory),
                "GNU patch": apply_with_tool(
                    ["patch", "-p1", "--force"], diff, new_release, temp_directory
                ),
                "plain three-way merge": merged,
                "kpatch rebase": rebased,
            }
            counts["runs"] += 1
            for tool, result in results.items():
                counts[tool] += result is not None
                validity = (
                    is_valid_source(path, read_source(new_release, path) or "", text)
                    for path, text in (result or {}).items()
                )
                counts[f"{tool}: broken"] += not all(validity)
            counts["only the plain merge succeeds, not kpatch"] += bool(merged and not rebased)
            counts["both succeed, with different results"] += bool(
                merged and rebased and merged != rebased
            )
    return counts


if __name__ == "__main__":
    seeds = list(map(int, sys.argv[1:])) or [1, 2, 3]
    with tempfile.TemporaryDirectory() as directory:
        columns = [count_results(seed, Path(directory)) for seed in seeds]
    print(f"{'seed':45}", *(f"{seed:5}" for seed in seeds))
    for row in columns[0]:
        print(f"{row:45}", *(f"{column[row]:5}" for column in columns))
