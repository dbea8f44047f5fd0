"""Parse a distribution's RECORD, and edit it by line so that a revert restores its bytes."""

from __future__ import annotations

import base64
import csv
import hashlib
import io
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from kpatch.errors import KpatchError
from kpatch.paths import STORE


class RecordRow(NamedTuple):
    digest: str
    """The hash in RECORD's format, `sha256=` and base64. Empty if the row has no hash."""
    size: str

    def matches_content(self, data: bytes) -> bool:
        algorithm, _, expected = self.digest.partition("=")
        if algorithm not in hashlib.algorithms_guaranteed or algorithm.startswith("shake"):
            return False
        digest = hashlib.new(algorithm, data)
        # Some installers, such as Debian's, write hex.
        encodings = (base64.urlsafe_b64encode(digest.digest()).decode(), digest.hexdigest())
        return expected.rstrip("=") in (encoded.rstrip("=") for encoded in encodings)


def parse_rows(record: bytes) -> dict[str, RecordRow]:
    """Parse the content of a RECORD file, and return its rows by path."""
    rows = csv.reader(io.StringIO(record.decode(errors="surrogateescape"), newline=""))
    try:
        return {fields[0]: RecordRow(*fields[1:]) for fields in rows if len(fields) == 3}
    except csv.Error as error:
        raise KpatchError(
            f"A package's RECORD is damaged at line {rows.line_num}: {error}.",
            hint="Reinstall that package.",
        ) from None


class DistRecord:
    """A distribution's RECORD file. As in the file, paths start with the package name."""

    def __init__(self, path: Path, data: bytes) -> None:
        self.path = path
        self.data = data
        self._text = "\n" + data.decode(errors="surrogateescape")

    @property
    def distribution(self) -> tuple[str, str]:
        """The distribution's name and version."""
        return parse_dist_info_name(self.path.parent.name)

    def has_kpatch_rows(self, package: str) -> bool:
        """Return whether RECORD lists kpatch's files: false before `apply` or after a reinstall."""
        return self._text.rfind(f"\n{package}/{STORE}/") >= 0  # Those rows are at the end.

    def find_row(self, path: str) -> str | None:
        start = self._text.rfind(f"\n{_format_csv_field(path)},") + 1
        if not start:
            return None
        end = self._text.find("\n", start)
        return self._text[start : end if end > 0 else None].rstrip("\r")

    def has_matching_hash(self, path: str, data: bytes | None) -> bool:
        """Return whether the row of `path` matches `data`. If `data` is None, no row may exist."""
        row = self.find_row(path)
        return row is None if data is None else row == format_row(path, data)

    def replace_rows(
        self, package: str, changed: Mapping[str, str | None], added: Mapping[str, str]
    ) -> DistRecord:
        """Return a copy with updated rows, and without the old rows of `package`'s store.

        Rows in `changed` are replaced in place, or removed if None. Rows in `added` are appended in
        sorted order.
        """
        replacements = {_format_csv_field(path): row for path, row in changed.items()}
        replacements.update(dict.fromkeys(map(_format_csv_field, added)))
        newline = "\r\n" if "\r\n" in self._text else "\n"
        has_final_newline = self._text.endswith("\n")
        lines = []
        for line in (self._text if has_final_newline else self._text + newline).split("\n")[1:-1]:
            path_field = line.rsplit(",", 2)[0]
            if path_field not in replacements:
                if not path_field.lstrip('"').startswith(f"{package}/{STORE}/"):
                    lines.append(line + "\n")
            elif (row := replacements[path_field]) is not None:
                lines.append(row + ("\r\n" if line.endswith("\r") else "\n"))
        text = "".join(lines + [added[path] + newline for path in sorted(added)])
        text = text if has_final_newline else text.rstrip("\r\n")
        return DistRecord(self.path, text.encode(errors="surrogateescape"))


def parse_dist_info_name(dist_info: str) -> tuple[str, str]:
    name, _, version = dist_info.removesuffix(".dist-info").rpartition("-")
    return name, version


def format_row(path: str, data: bytes | None) -> str:
    """Format a RECORD row. A deleted file keeps a row without a hash, to preserve the row order."""
    if data is None:
        return f"{_format_csv_field(path)},,"
    digest = base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip("=")
    return f"{_format_csv_field(path)},sha256={digest},{len(data)}"


def _format_csv_field(path: str) -> str:
    line = io.StringIO()
    csv.writer(line, lineterminator="").writerow([path])
    return line.getvalue()
