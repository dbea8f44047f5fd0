"""Make the compiler report which changed files contain a change that it compiles.

A change inside `#ifdef USE_ROCM` has no effect on CUDA. So each conditional branch with a change
defines a macro, and the end of each unit prints the macros that are defined. The host pass and each
device pass print separately.
"""

import re
from collections.abc import Iterable
from difflib import SequenceMatcher
from itertools import accumulate
from typing import NamedTuple

from kpatch.native.cpp import CppFile
from kpatch.paths import compute_sha256

_PREFIX = "KPATCH_ACTIVE_"
_REPORT = re.compile(rf"{_PREFIX}(\w+)")
_CONDITIONAL = re.compile(r"#\s*(?:if|el|endif)")


class MarkedFile(NamedTuple):
    content: bytes
    markers: tuple[str, ...]


def insert_markers(path: str, old_file: CppFile, new_file: CppFile) -> MarkedFile:
    """Define a marker in each branch of `new_file` that differs from `old_file`."""
    branch_ends = _find_changed_branches(old_file, new_file)
    file_marker = compute_sha256(path.encode())[:12]
    text = new_file.text
    if branch_ends is None:
        text += f"\n\n#define {_PREFIX}{file_marker}\n"
        return MarkedFile(text.encode("latin-1"), (file_marker,))
    parts, offset, line_number = [], 0, 1
    for directive in new_file.directives:
        if directive.is_conditional:
            parts.append(text[offset : directive.end])
            line_number += parts[-1].count("\n")
            offset = directive.end
            if offset in branch_ends:
                parts.append(f"\n#define {_PREFIX}{file_marker}_{offset}")
            # Every branch restores the line numbers, because skipped lines are counted too.
            parts.append(f"\n#line {line_number + 1}")
    markers = tuple(f"{file_marker}_{end}" for end in sorted(branch_ends))
    return MarkedFile("".join([*parts, text[offset:]]).encode("latin-1"), markers)


def _find_changed_branches(old_file: CppFile, new_file: CppFile) -> set[int] | None:
    """Return the end offsets of the directives that open the branches with a change.

    Return None if any change is unconditional or changes a condition, or if only comments changed.
    """
    raw_lines = new_file.uncommented.split("\n")
    offsets = [0, *accumulate(len(line) + 1 for line in raw_lines)]
    old_lines = [line.strip() for line in old_file.uncommented.split("\n")]
    new_lines = [line.strip() for line in raw_lines]
    conditionals = [directive for directive in new_file.directives if directive.is_conditional]
    branch_ends = set()
    matcher = SequenceMatcher(None, old_lines, new_lines)
    for tag, old_start, old_end, start, end in matcher.get_opcodes():
        changed_text = " ".join([*old_lines[old_start:old_end], *new_lines[start:end]])
        if tag == "equal" or not changed_text.strip():
            continue
        offset = offsets[start]
        conditions = new_file.get_conditions(offset)
        is_in_condition = any(entry.start < offset <= entry.end for entry in conditionals)
        if not conditions or is_in_condition or _CONDITIONAL.search(changed_text):
            return None
        branch_ends.add(conditions[-1][-1].end)
    return branch_ends or None


def render_report(markers: Iterable[str]) -> bytes:
    """Return the directives that print the defined `markers`, for the end of a unit."""
    # The literal is split, so that a source excerpt in a diagnostic is not read as a report.
    directives = (
        f'\n\n#ifdef {_PREFIX}{marker}\n#pragma message("{_PREFIX}" "{marker}")\n#endif\n'
        for marker in markers
    )
    return "".join(directives).encode()


def parse_report(compiler_output: str) -> set[str]:
    lines = [line for line in compiler_output.splitlines() if "pragma" in line]
    return set(_REPORT.findall("\n".join(lines)))


def remove_report(compiler_output: str) -> str:
    return re.sub(rf"(?m)^.*{_PREFIX}.*\n(?:[ |]*\^.*\n+)?", "", compiler_output)
