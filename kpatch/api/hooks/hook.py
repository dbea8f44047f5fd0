"""The data classes that declare a hook."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from kpatch.api.hooks.edits import Edit

if TYPE_CHECKING:
    from kpatch.api.tree import Tree


class Shape:
    """One known variant of vLLM's code, and the edits for that variant.

    `place` is `module:Name` or `module:Class.method`, with the module relative to `vllm`. With
    `in_file`, the edits search the whole file that contains the definition. `takes` lists the
    parameters that the edits read, as `name` or `name: annotation`. With an annotation, a parameter
    is still found after vLLM renames it.
    """

    def __init__(
        self, place: str, *edits: Edit, takes: tuple[str, ...] = (), in_file: bool = False
    ) -> None:
        self.place = place
        self.edits = edits
        self.takes = takes
        self.in_file = in_file


@dataclass(frozen=True)
class Hook:
    """A named edit with alternative shapes. The first match is applied; no match is drift."""

    name: str
    shapes: tuple[Shape, ...]
    why: str
    remove_when: str
    runtime: str = ""
    """The run-time module that the hook's code calls, as `package.module as alias`."""
    speed_only: bool = False
    """If True and no shape matches, the patch is applied without this hook, with a warning."""
    backport: bool = False
    """If True, the shapes describe past releases, and the hook is skipped if none matches."""
    bypasses: Callable[[Tree], Mapping[str, str]] | None = None
    """Returns the paths of the files that the applied hook bypasses, each with the reason."""

    def __post_init__(self) -> None:
        if not (isinstance(self.shapes, tuple | list) and self.shapes):
            raise ValueError(f"hook {self.name}: `shapes` must be a tuple of at least one Shape")

    def to_json(self) -> dict[str, object]:
        return {
            "name": self.name,
            "why": self.why,
            "remove_when": self.remove_when,
            "speed_only": self.speed_only,
            "backport": self.backport,
            "shapes": [
                {
                    "place": shape.place,
                    "takes": list(shape.takes),
                    "edits": [{"kind": type(edit).__name__, **vars(edit)} for edit in shape.edits],
                }
                for shape in self.shapes
            ],
        }
