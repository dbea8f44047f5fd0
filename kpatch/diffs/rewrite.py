"""Replace the hunks of a saved diff.

Descriptions, commit messages and skipped sections, such as those for tests/, are preserved.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from kpatch.diffs.header import parse_header
from kpatch.diffs.merge import merge_versions
from kpatch.diffs.model import FileChange
from kpatch.diffs.parser import Diff, read_diff
from kpatch.diffs.writer import FileRevision, format_blob_range, format_git_header, format_hunks


def iter_rewritten_diffs(
    diff: Diff,
    original: bytes,
    sections: Sequence[FileChange],
    files_after_section: Sequence[Mapping[str, bytes | None]],
    revision_pairs: Sequence[tuple[FileRevision, FileRevision]],
    version: str,
) -> Iterator[bytes]:
    """Yield candidate texts for the rebased diff.

    The first keeps the existing file headers, because the `-p` option of other tools may depend on
    them. The next has git's headers.

    `sections` are the changes of `diff`, with resolved paths. If several of them change the same
    file, `files_after_section` has the changed files after each one. `revision_pairs` has the
    revision of each file on the old release and on the new one. `version` is the new base.
    """
    revisions, added_revisions = _assign_revisions_to_sections(
        sections, files_after_section, revision_pairs
    )
    has_same_files = not added_revisions and all(
        (revision.old, revision.new) == (sections[index].old, sections[index].new)
        and not sections[index].is_copy
        for index, revision in revisions.items()
    )
    lines = [line.encode(errors="surrogateescape") for line in diff.lines]
    if (base := diff.header.base) and base.package == "vllm":
        lines = _replace_base_version(lines, sections[0].span.start, base.version, version)
    for should_keep_headers in (True, False) if has_same_files else (False,):
        chunks, position = [], 0
        for index, section in enumerate(sections):
            chunks += lines[position : section.span.start]
            position = section.span.stop
            if revision := revisions.get(index):
                section_lines = lines[section.span.start : position]
                build_header = _update_existing_header if should_keep_headers else _build_git_header
                chunks += [build_header(section_lines, revision), format_hunks(revision)]
        chunks += [
            format_git_header(revision) + format_hunks(revision) for revision in added_revisions
        ]
        yield _restore_line_endings(original, b"".join([*chunks, *lines[position:]]))


def rewrite_order_fields(
    path: Path, text: bytes, requires: Sequence[str], after: Sequence[str]
) -> bytes:
    """Return `text` with its `Requires:` lines replaced by the `requires` and `after` fields."""
    diff = read_diff(path, text)
    header_lines = enumerate(diff.lines[: diff.changes[0].span.start])
    first_index, *other_indexes = (
        index for index, line in header_lines if parse_header(path, [line]).requires
    )
    prefix = diff.lines[first_index][: diff.lines[first_index].lower().index("requires")]
    fields = (("Requires", requires), ("After", after))
    lines = [line for index, line in enumerate(diff.lines) if index not in other_indexes]
    lines[first_index] = "".join(f"{prefix}{key}: {', '.join(ids)}\n" for key, ids in fields if ids)
    return _restore_line_endings(text, "".join(lines).encode(errors="surrogateescape"))


def _assign_revisions_to_sections(
    sections: Sequence[FileChange],
    files_after_section: Sequence[Mapping[str, bytes | None]],
    revision_pairs: Sequence[tuple[FileRevision, FileRevision]],
) -> tuple[dict[int, FileRevision], list[FileRevision]]:
    """Return the new revision by section index, and the revisions that need a new section."""
    paths = [section.new or section.old for section in sections]
    revisions, added_revisions = {}, []
    for old_revision, new_revision in revision_pairs:
        indexes = [index for index, path in enumerate(paths) if path == old_revision.path]
        if not indexes:
            added_revisions.append(new_revision)
            continue
        is_rename = any(
            revision.old and revision.new and revision.old != revision.new
            for revision in (old_revision, new_revision)
        )
        if files_after_section and not is_rename:
            # Keep each commit's part of the change in that commit. If a commit does not merge
            # cleanly on its own, combine it with the next one.
            previous_content = new_revision.before
            for index in indexes[:-1]:
                ours = files_after_section[index].get(old_revision.path, old_revision.before)
                partial_merge = merge_versions(old_revision.before, ours, new_revision.before)
                if partial_merge.is_clean:
                    revisions[index] = FileRevision.from_contents(
                        new_revision.path, previous_content, partial_merge.content
                    )
                    previous_content = partial_merge.content
            new_revision = FileRevision.from_contents(
                new_revision.path, previous_content, new_revision.after
            )
        revisions[indexes[-1]] = new_revision
    non_empty_revisions = {
        index: revision for index, revision in revisions.items() if not revision.is_empty
    }
    return non_empty_revisions, [revision for revision in added_revisions if not revision.is_empty]


def _update_existing_header(section: list[bytes], revision: FileRevision) -> bytes:
    end = next((index for index, line in enumerate(section) if line.startswith(b"@@")), None)
    if end is None or not format_hunks(revision):
        return _build_git_header(section, revision)
    index_line = f"index {format_blob_range(revision)}".encode()
    return re.sub(rb"(?m)^index \w+\.\.\w+", index_line, b"".join(section[:end]))


def _build_git_header(section: list[bytes], revision: FileRevision) -> bytes:
    header, section_text = format_git_header(revision), b"".join(section)
    if mode := re.search(rb"(?m)^new file mode \d+", section_text):
        return header.replace(b"\nnew file mode 100644", b"\n" + mode[0])
    if (
        revision.old
        and revision.new
        and (mode := re.search(rb"(?m)^old mode .*\nnew mode .*", section_text))
    ):
        return header.replace(b"\n", b"\n" + mode[0] + b"\n", 1)
    return header


def _replace_base_version(
    lines: list[bytes], header_end: int, old_version: str, new_version: str
) -> list[bytes]:
    return [
        line.replace(old_version.encode(), new_version.encode(), 1)
        if index < header_end and re.match(rb"(?i)\W*base:", line)
        else line
        for index, line in enumerate(lines)
    ]


def _restore_line_endings(original: bytes, text: bytes) -> bytes:
    """Convert `text` to CRLF if `original` uses only CRLF, and remove new trailing blank lines."""
    if text.endswith(b"\n\n") and not original.replace(b"\r", b"").endswith(b"\n\n"):
        text = text.rstrip(b"\n") + b"\n"
    if 0 < original.count(b"\r\n") == original.count(b"\n"):
        return text.replace(b"\r\n", b"\n").replace(b"\n", b"\r\n")
    return text
