"""The `Host` object that a patch's build and check functions receive."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from kpatch.environment.architectures import Architectures


@dataclass(frozen=True)
class Host:
    """The machine that kpatch runs on. Builds and checks can access it, but planning cannot."""

    python: Path
    """The Python interpreter of the target install."""
    root: Path
    """The directory that contains vllm/."""
    cache: Path
    """The directory for caching expensive results. It may not exist yet."""
    architectures: Architectures
    progress: Callable[[str], None]
