"""Parse the header of a diff: the description and the fields above its first file."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from kpatch.paths import VLLM

COMMIT_START = re.compile(r"From [0-9a-f]{40,64} |commit [0-9a-f]{40,64}\b")
_FIELD = re.compile(r"[#\s]*(requires|after|base|partial|remove[- ]when): *(.*\S)", re.IGNORECASE)
_MAIL_HEADER = re.compile(r"(From|Date|Author|MIME-|Content-)\S*:")
_BASE = re.compile(r"(?:([A-Za-z_]\w*)(?: +| *== *))?v?(\d+\.[\w.+!-]*\w)(?: |$)")
_ID = re.compile(r"\w[\w.+/-]*")
_SUFFIXES = (".patch", ".diff", ".py", ".toml")
_MAX_DESCRIPTION_LINES = 400


class BaseRelease(NamedTuple):
    """The release that the line numbers of a diff refer to."""

    package: str
    version: str

    def matches_version(self, version: str) -> bool:
        """Return whether `version` is this release, ignoring a local version suffix.

        A build for another device, such as 0.27.1+rocm700, has the same Python files.
        """
        return self.version in (version, version.partition("+")[0])


@dataclass(frozen=True)
class DiffHeader:
    why: str = ""
    upstream: str = ""
    remove_when: str = ""
    requires: tuple[str, ...] = ()
    after: tuple[str, ...] = ()
    base: BaseRelease | None = None
    is_partial: bool = False
    """Whether the parts of the diff that cannot take effect are left out."""


def parse_header(path: Path, lines: Sequence[str]) -> DiffHeader:
    """Parse the header `lines` of the diff at `path`.

    A commit message may start a sentence with a field name, such as `Requires:`. That line remains
    part of the description.
    """
    description_lines = []
    ids_by_field: dict[str, list[str]] = {"requires": [], "after": []}
    base, remove_when, is_partial = None, "", False
    for line in _unfold_mail_headers(lines):
        match = _FIELD.match(line)
        field, value = (match[1].lower(), match[2]) if match else ("", "")
        if field.startswith("remove"):
            remove_when = remove_when or value
        elif field == "partial" and value.lower() in ("yes", "no"):
            is_partial = value.lower() == "yes"
        elif field in ids_by_field and (patch_ids := _parse_patch_ids(path.parent, value)):
            ids_by_field[field] += patch_ids
        elif not COMMIT_START.match(line) and not _MAIL_HEADER.match(line):
            description_lines.append(re.sub(r"^(Subject: (\[[^]]*PATCH[^]]*\] )?|# ?)", "", line))
        if field == "base" and (release := _BASE.match(value)):
            package = release[1] or VLLM
            base = base or BaseRelease(VLLM if package.lower() == VLLM else package, release[2])
    lines_above_diffstat = takewhile(
        lambda line: line != "---\n", description_lines[:_MAX_DESCRIPTION_LINES]
    )
    description = "".join(lines_above_diffstat).strip()
    source_lines = [line for line in lines if line.startswith("Source: ")]
    link = re.search(r"https?://[^\s)>]+", "".join([*source_lines, description]))
    return DiffHeader(
        description,
        link[0].rstrip(".,") if link else "",
        remove_when,
        tuple(dict.fromkeys(ids_by_field["requires"])),
        tuple(dict.fromkeys(ids_by_field["after"])),
        base,
        is_partial,
    )


def _unfold_mail_headers(lines: Sequence[str]) -> list[str]:
    """Join the lines of a `From:` or `Subject:` that git has folded, and decode the subject."""
    unfolded: list[str] = []
    for line in lines:
        is_continuation = line.startswith(" ") and line.strip() and not _FIELD.match(line)
        if is_continuation and unfolded and unfolded[-1].startswith(("From: ", "Subject: ")):
            unfolded[-1] = unfolded[-1].rstrip() + line
        else:
            unfolded.append(line)
    return list(map(_decode_subject, unfolded))


def _decode_subject(line: str) -> str:
    if not (line.startswith("Subject: ") and "=?" in line):
        return line
    from email.policy import default  # a slow import, which few diffs need

    return f"{default.header_factory('subject', line.rstrip())}\n"


def _parse_patch_ids(directory: Path, value: str) -> list[str]:
    """Return the patch ids that `value` lists, or an empty list if `value` is prose."""
    items = [item.strip() for item in value.split(",") if item.strip()]
    words = [word for item in items for word in item.split()]
    if not all(map(_ID.fullmatch, words)):
        return []
    patch_ids = [re.sub(r"\.(patch|diff|py|toml)$", "", word) for word in words]

    def is_likely_patch_id(word: str) -> bool:
        return "-" in word or any(
            os.path.exists(directory / f"{word}{suffix}") for suffix in _SUFFIXES
        )

    return patch_ids if words == items or all(map(is_likely_patch_id, patch_ids)) else []
