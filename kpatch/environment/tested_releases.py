"""The releases that the built-in patches are tested on. No patch state depends on this list."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from packaging.version import Version

RELEASES = (
    *("0.18.0", "0.18.1", "0.19.0", "0.19.1", "0.20.0", "0.20.1", "0.20.2", "0.21.0", "0.22.0"),
    *("0.22.1", "0.23.0", "0.24.0", "0.25.0", "0.25.1", "0.26.0", "0.27.0", "0.27.1", "0.28.0"),
    *("0.29.0", "0.30.0", "0.31.0", "0.32.0", "0.33.0", "0.34.0", "0.35.0", "0.36.0"),
)


def describe_newest_tested() -> str:
    newest = RELEASES[-1]
    return f"The newest vLLM that this kpatch was tested on is {newest}: pip install vllm=={newest}"


def get_untested_warnings(version: str) -> list[str]:
    if version.partition("+")[0] in RELEASES:  # Avoid importing packaging in the common case.
        return []
    if parse_version(version).release[:3] <= parse_version(RELEASES[-1]).release:
        return []
    return [
        f"vLLM {version} is newer than {RELEASES[-1]}, the newest release tested. "
        "Patches match the structure of the code, not the version; run `kpatch verify` before "
        "you serve."
    ]


def parse_version(version: str) -> Version:
    """Parse `version` without its local part, such as `+rocm700`. An invalid one counts as 0."""
    from packaging.version import InvalidVersion, Version

    try:
        return Version(version.partition("+")[0])
    except InvalidVersion:
        return Version("0")
