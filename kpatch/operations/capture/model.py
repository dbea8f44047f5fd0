"""The options of `kpatch capture`, and the edits that it collects."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from kpatch.planning.plan import PlannedChange

# The backup files that editors, `patch` and scripts create before they change a file.
_BACKUP = re.compile(r"(~|\.(orig|rej|bak|backup|sw[a-p]))$|\.(py|json)\.(orig|bak|pre)\b[^/]*$")


class CaptureOptions(NamedTuple):
    name: str
    directory: Path
    message: str = ""
    bases: tuple[str, ...] = ()
    command: str | None = None
    packages: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()

    @property
    def path(self) -> Path:
        return self.directory / f"{self.name}.patch"

    def is_excluded(self, path: str) -> bool:
        patterns = (pattern.rstrip("/") for pattern in self.exclude)
        return any(
            fnmatchcase(path, pattern) or fnmatchcase(path, f"{pattern}/*") for pattern in patterns
        )


@dataclass(frozen=True)
class CapturedEdits:
    changes: Mapping[str, tuple[bytes | None, bytes | None]]
    """The content of each file before and after the edit."""
    originals: Mapping[str, bytes | None]
    """The original content of each file that still contains the edit."""
    patched: Mapping[str, PlannedChange]
    """The changes that the applied patches make to these files."""
    description: str


def is_backup(path: str) -> bool:
    return bool(_BACKUP.search(path))


def is_binary(*contents: bytes | None) -> bool:
    return any(b"\0" in content for content in contents if content)
