"""Where to look for vLLM's native sources. Every command imports this module, so keep it small."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple


class SourceOptions(NamedTuple):
    path: Path | None = None
    """The checkout or sdist from `--vllm-source`. If it is None, the package index is used."""
    progress: Callable[[str], None] = lambda _: None
    is_exclusive: bool = True
    """If False, the index provides the releases whose sources are not at `path`."""
    can_download: bool = True
