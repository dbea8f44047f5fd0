"""Parse a diff file into a `Diff`, after undoing the changes that editors and email make to it."""

import codecs
import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from unidiff import patch as unidiff
from unidiff.errors import UnidiffParseError

from kpatch.diffs.header import COMMIT_START, DiffHeader, parse_header
from kpatch.diffs.model import FileChange, Hunk
from kpatch.errors import KpatchError

_TOOL_HEADER = ("diff ", "Index: ", "=====")
MAX_MEGABYTES = 20
_SAVE_HINT = "Regenerate it with `git diff > FILE`, or append .diff to the pull request URL."
GIT_HEADER = re.compile(
    r"(index|(?:old|new|new file|deleted file) mode|(?:dis)?similarity index"
    r"|(?:rename|copy) (?:from|to)) (.*)"
)


@dataclass(frozen=True)
class Diff:
    path: Path
    lines: tuple[str, ...]
    header: DiffHeader
    changes: tuple[FileChange, ...]
    may_be_stripped: bool
    """No line has trailing whitespace, so an editor may have stripped it from the context too."""
    ignores_csrc: bool = False
    """Whether the sections for vLLM's csrc/ count as parts that cannot take effect."""


def read_diff(path: Path, data: bytes | None = None) -> Diff:
    """Parse the diff at `path`. If `data` is given, parse it instead of reading the file."""
    lines = decode_lines(path, read_diff_bytes(path) if data is None else data)
    changes = tuple(_convert_file(file, lines) for file in _parse_patch_set(path, lines))
    header = parse_header(path, lines[: changes[0].span.start])
    is_stripped = not any(line.endswith((" \n", "\t\n", " \r\n", "\t\r\n")) for line in lines)
    return Diff(path, tuple(lines), header, changes, is_stripped)


def _convert_file(file: unidiff.PatchedFile, lines: list[str]) -> FileChange:
    # The line number that unidiff gives a file is that of its `diff --git` line, or else that of
    # its `+++` line.
    start = (file.diff_line_no or 1) - 1
    end = start + 1
    git_fields: dict[str, str] = {}
    if lines[start].startswith("diff --git "):
        names_index = end = _find_git_header_end(lines, start)
        git_fields = {
            match[1]: match[2] for line in lines[start:end] if (match := GIT_HEADER.match(line))
        }
    else:
        names_index = start = max(start - lines[start].startswith("+++ "), 0)
        while start and lines[start - 1].startswith(_TOOL_HEADER):
            start -= 1
    if file:
        end = max((line.diff_line_no or 0 for line in file[-1]), default=end)
        end += any(line.startswith("\\") for line in lines[end : end + 1])
    raw_names = [file.source_file, file.target_file]
    if _has_file_names_at(lines, names_index):
        raw_names = [line[4:] for line in lines[names_index : names_index + 2]]
    old, new = _parse_file_names(file, git_fields, raw_names)
    old_hash, _, new_hash = git_fields.get("index", "").partition(" ")[0].partition("..")
    return FileChange(
        old,
        new,
        tuple(_convert_hunk(hunk) for hunk in file if hunk.added or hunk.removed),
        file.diff_line_no or 1,
        range(start, min(end, len(lines))),
        (old_hash, new_hash),
        is_rename="rename from" in git_fields,
        is_copy="copy from" in git_fields,
        is_text=not (file.is_binary_file or file.is_symlink or file.is_submodule),
        has_mode_change="new mode" in git_fields,
    )


def _parse_file_names(
    file: unidiff.PatchedFile, git_fields: dict[str, str], raw_names: list[str]
) -> tuple[str | None, str | None]:
    for operation in ("rename", "copy"):
        if f"{operation} from" in git_fields and f"{operation} to" in git_fields:
            return _unquote_name(git_fields[f"{operation} from"]), _unquote_name(
                git_fields[f"{operation} to"]
            )
    old, new = map(_parse_file_name, raw_names)
    # `diff -N` marks a missing file with the timestamp of the Unix epoch.
    has_epoch_timestamp = [
        bool(re.search(r"\s(1970-01-01|1969-12-31) ", name)) for name in raw_names
    ]
    if "new file mode" in git_fields or (has_epoch_timestamp[0] and file.is_added_file):
        old = None
    elif "deleted file mode" in git_fields or (has_epoch_timestamp[1] and file.is_removed_file):
        new = None
    return old, new


def _parse_file_name(raw_name: str) -> str | None:
    # Some tools put spaces, not a tab, before the date.
    name = _unquote_name(re.split(r"\t| \d{4}-\d\d-\d\d ", raw_name[:4096])[0].strip())
    return None if name == "/dev/null" else name


def _unquote_name(name: str) -> str:
    """Decode a quoted file name. git quotes a non-ASCII name, and uses octal escapes in it."""
    quoted = re.fullmatch(r'"((?:[^\\]|\\[0-3][0-7]{2}|\\[abfnrtv"\\])*)"', name)
    return os.fsdecode(codecs.escape_decode(os.fsencode(quoted[1]))[0]) if quoted else name


def _convert_hunk(hunk: unidiff.Hunk) -> Hunk:
    lines: list[tuple[str, str]] = []
    for line in hunk:
        if line.line_type == "\\" and lines:
            lines[-1] = (lines[-1][0], lines[-1][1].removesuffix("\n"))
        elif line.line_type in (" ", "+", "-"):
            lines.append((line.line_type, line.value))
    # An empty side has the number of the preceding line. A non-empty side has the number of its
    # first line.
    old_start = max(hunk.source_start - bool(hunk.source_length), 0)
    new_start = max(hunk.target_start - bool(hunk.target_length), 0)
    header_line = (hunk[0].diff_line_no or 2) - 1
    return Hunk(lines, old_start, new_start, header_line, hunk.section_header.strip())


def read_diff_bytes(path: Path) -> bytes:
    if not path.is_file():
        raise KpatchError(f"{path} is not a regular file.", hint=_SAVE_HINT)
    if path.stat().st_size > MAX_MEGABYTES * 1024 * 1024:
        raise KpatchError(
            f"{path} is over the size limit of {MAX_MEGABYTES} MB for a diff.",
            hint="Limit the diff to the package, for example with `git diff -- vllm/`.",
        )
    return path.read_bytes()


def decode_lines(path: Path, data: bytes) -> list[str]:
    """Decode `data` into lines that each end in `\\n`. Invalid UTF-8 becomes surrogates."""
    try:  # PowerShell's `>` writes UTF-16.
        text = data.decode(json.detect_encoding(data), "surrogateescape")
    except UnicodeDecodeError as error:
        raise KpatchError(
            f"{path}:1: cannot decode the diff, which may be truncated: {error}.",
            hint=_SAVE_HINT,
        ) from None
    if not text.strip():
        raise KpatchError(f"{path} is empty.", hint=_SAVE_HINT)
    if re.match(r"\s*<(!doctype|html|head|body|meta|\?xml|!--)", text[:4096], re.IGNORECASE):
        raise KpatchError(f"{path} is a saved web page (HTML), not a diff.", hint=_SAVE_HINT)
    if re.search(r"^\x1b\[[\d;]{0,16}m(diff|---) ", text, re.MULTILINE):
        text = re.sub(r"\x1b\[[\d;]{0,16}m", "", text)
    # If the header lines have no CR, then a CR in a hunk line is part of the target file.
    has_crlf_headers = re.search(r"^(diff --git|\+\+\+) .*\r$", text, re.MULTILINE)
    verbatim_prefixes = () if has_crlf_headers else (" ", "+", "-")
    # `cat a.patch b.patch` leaves the second file's BOM at the start of a line.
    return [
        (line if line.startswith(verbatim_prefixes) else line.rstrip("\r").removeprefix("\ufeff"))
        + "\n"
        for line in text.removesuffix("\n").split("\n" if "\n" in text else "\r")
    ]


def _parse_patch_set(path: Path, lines: list[str]) -> unidiff.PatchSet:
    # An editor that trims the end of a file removes blank context lines, so add some back.
    padded_lines = [*_replace_git_names(_blank_commit_messages(lines)), *["\n"] * 8]
    line_number = 0

    def iter_counted_lines() -> Iterator[str]:
        nonlocal line_number
        for line_number, line in enumerate(padded_lines, 1):  # noqa: B007
            # diff translates this marker into the user's language.
            yield "\\ No newline at end of file\n" if line.startswith("\\ ") else line

    try:
        files = unidiff.PatchSet(iter_counted_lines())
    except (UnidiffParseError, ValueError) as error:
        raise KpatchError(
            f"{path}:{min(line_number, len(lines) + 1)}: not a valid diff: "
            f"{str(error).strip()[:120]}",
            hint=f"The diff may be truncated, or its @@ line counts may be wrong. {_SAVE_HINT}",
        ) from None
    if not files:
        raise KpatchError(f"{path}:1: there is no unified diff in this file.", hint=_SAVE_HINT)
    _reject_uncounted_lines(path, padded_lines, files)
    _reject_empty_sections(path, padded_lines, files)
    return files


def _find_git_header_end(lines: list[str], header_start: int) -> int:
    """Return the index of the line after the `diff --git` header at `header_start`."""
    end = header_start + 1
    while end < len(lines) and GIT_HEADER.match(lines[end]):
        end += 1
    return end


def _has_file_names_at(lines: list[str], index: int) -> bool:
    return [line[:4] for line in lines[index : index + 2]] == ["--- ", "+++ "]


def _replace_git_names(lines: list[str]) -> list[str]:
    """Replace the file names in git headers with placeholders that unidiff accepts.

    git uses the `---` and `+++` lines, but unidiff requires the `diff --git` line to match them.
    """
    cleaned_lines = list(lines)
    for header_start, line in enumerate(lines):
        if line.startswith("diff --git ") and _has_file_names_at(
            lines, header_end := _find_git_header_end(lines, header_start)
        ):
            is_deleted = any(
                header_line.startswith("deleted") for header_line in lines[header_start:header_end]
            )
            name = "/dev/null" if is_deleted else "b/file"
            cleaned_lines[header_start], cleaned_lines[header_end + 1] = (
                "diff --git a/file b/file\n",
                f"+++ {name}\n",
            )
    return cleaned_lines


def _blank_commit_messages(lines: list[str]) -> list[str]:
    """Blank out commit messages, because they may quote a diff. Line numbers do not change."""
    starts = [index for index, line in enumerate(lines) if COMMIT_START.match(line)]
    cleaned_lines = list(lines)
    for start, end in zip(starts, [*starts[1:], len(lines)], strict=False):
        separator_index = next(
            (index for index in range(start, end) if lines[index] == "---\n"), start
        )
        headers = [index for index in range(start, end) if lines[index].startswith("diff --git ")]
        # `---` is git's separator only if a diffstat follows. A removed `--` line looks the same.
        has_diffstat = separator_index + 1 < end and " | " in lines[separator_index + 1]
        body_start = next(
            (index for index in headers if index > separator_index or not has_diffstat), start
        )
        cleaned_lines[start:body_start] = ["#\n"] * (body_start - start)
    return cleaned_lines


def _reject_empty_sections(path: Path, lines: list[str], files: unidiff.PatchSet) -> None:
    for file in files:
        header = "".join(file.patch_info or ())
        needs_no_hunk = re.search(r"^(new|deleted|rename|copy) ", header, re.MULTILINE)
        if not file and not file.is_binary_file and not needs_no_hunk:
            line_number = file.diff_line_no or 1
            explanation = "The diff may be truncated."
            if any(
                next_line.startswith("@@") for next_line in lines[line_number : line_number + 4]
            ):
                explanation = "An @@ line needs line numbers, as in `@@ -10,7 +10,8 @@`."
            raise KpatchError(
                f"{path}:{line_number}: the section for this file has no hunk.",
                hint=f"{explanation} {_SAVE_HINT}",
            )


def _reject_uncounted_lines(path: Path, lines: list[str], files: unidiff.PatchSet) -> None:
    """Raise KpatchError if a hunk has more lines than its header declares.

    unidiff ignores the extra lines as comments, which would silently drop part of a fix.
    """
    for hunk in (hunk for file in files for hunk in file):
        index = max((line.diff_line_no or 0 for line in hunk), default=len(lines))
        while index < len(lines) and not re.fullmatch(r"--+\s*", lines[index]):
            line = lines[index]
            index += 1
            if line[0] in "+-" and not line.startswith("--- "):
                raise KpatchError(
                    f"{path}:{index}: the hunk has more lines than its @@ header declares.",
                    hint=f"The diff was probably edited manually. {_SAVE_HINT}",
                )
            if line.startswith("@@") and not re.match(r"@@ -\d+(,\d+)? \+\d+(,\d+)? @@", line):
                raise KpatchError(
                    f"{path}:{index}: invalid hunk header; expected the form `@@ -10,7 +10,8 @@`.",
                    hint=_SAVE_HINT,
                )
            if line[0] not in " \n\\":
                break
