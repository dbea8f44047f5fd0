"""The state of one patch on one vLLM."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

State = Literal["pending", "applied", "upstream", "inapplicable", "drift"]


class PatchWarning(NamedTuple):
    text: str
    when_env: str = ""


@dataclass(frozen=True)
class PatchResult:
    id: str
    status: State
    reason: str = ""
    files: tuple[str, ...] = ()
    warnings: tuple[PatchWarning, ...] = ()
    requires: tuple[str, ...] = ()
