"""Measure how CPU time grows with the size of a diff and with the number of diffs in a stack.

.venv/bin/python -m benchmarks.large_diffs
"""

import tempfile
from collections import Counter
from pathlib import Path

from benchmarks.commands import KPATCH, compare_commands
from tests.support import copy_release


def write_large_diff(hunk_count: int, root: Path) -> list[object]:
    """Write a file and a diff that changes every tenth line, and return kpatch's options for them.

    The line numbers of every hunk are wrong, so kpatch must search for each one.
    """
    name = f"table_{hunk_count}"
    (root / f"vllm/{name}.py").write_text(
        "".join(f"v{index} = {index}\n" for index in range(10 * hunk_count))
    )
    diff = [f"--- a/vllm/{name}.py\n+++ b/vllm/{name}.py\n"]
    for line_index in range(4, 10 * hunk_count, 10):
        diff.append(f"@@ -{line_index + 20},7 +{line_index + 20},7 @@\n")
        for index in range(line_index - 3, line_index + 4):
            diff.append(
                f"-v{index} = {index}\n+v{index} = None\n"
                if index == line_index
                else f" v{index} = {index}\n"
            )
    (root / f"{name}.patch").write_text("".join(diff))
    return ["--path", root, "--patches", root, "--only", name]


def write_diff_stack(diff_count: int, root: Path) -> list[object]:
    """Write a stack of diffs, and return kpatch's options for it.

    Each diff changes one line of vLLM's largest file, and applies on top of the previous diffs.
    """
    name = "vllm/v1/worker/gpu_model_runner.py"
    lines = (root / name).read_text().splitlines(True)
    counts = Counter(lines)
    unique_line_indices = [
        index for index, line in enumerate(lines) if counts[line] == 1 and line.endswith(",\n")
    ]
    directory = root / f"stack_{diff_count}"
    directory.mkdir()
    for number, line_index in enumerate(unique_line_indices[:diff_count]):
        original_lines = lines[line_index - 3 : line_index + 4]
        lines[line_index] = f"{lines[line_index][:-1]}  # {number}\n"
        body = [f" {line}" for line in original_lines]
        body[3] = f"-{original_lines[3]}+{lines[line_index]}"
        header = f"--- a/{name}\n+++ b/{name}\n@@ -{line_index - 2},7 +{line_index - 2},7 @@\n"
        (directory / f"{number:04}.patch").write_text(header + "".join(body))
    return [
        "--path",
        root,
        "--patches",
        directory,
        *(f"--only={index:04}" for index in range(diff_count)),
    ]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temp_directory:
        root = copy_release("0.19.1", temp_directory)
        small_diff_options, large_diff_options = (
            write_large_diff(5_000, root),
            write_large_diff(20_000, root),
        )
        print("20,000 hunks against 5,000")
        for command in ("status", "diff"):
            compare_commands(
                command,
                [KPATCH, command, *large_diff_options],
                [KPATCH, command, *small_diff_options],
                root,
                3,
            )
        small_stack_options, large_stack_options = (
            write_diff_stack(50, root),
            write_diff_stack(400, root),
        )
        print("400 diffs on one file against 50")
        for command in ("status", "diff"):
            compare_commands(
                command,
                [KPATCH, command, *large_stack_options],
                [KPATCH, command, *small_stack_options],
                root,
                3,
            )
