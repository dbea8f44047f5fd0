"""Find the parameters in a shape's `takes`, by name or, after a rename, by annotation."""

import ast
import dataclasses
import re
from collections.abc import Mapping, Sequence

from kpatch.api.hooks.edits import Decorate, Edit
from kpatch.api.hooks.symbol_lookup import Definition, FunctionNode
from kpatch.errors import Drift


def find_renamed_parameters(definition: Definition, takes: Sequence[str]) -> dict[str, str]:
    """Map each renamed parameter in `takes` to its new name. Raise Drift if one is not found."""
    actual = get_annotations(definition)
    expected = {
        name: annotation for name, _, annotation in (entry.partition(": ") for entry in takes)
    }
    renamed = {}
    for name in (name for name in expected if name not in actual):
        candidates = [
            new
            for new, annotation in actual.items()
            if annotation == expected[name] and new not in expected
        ]
        if len(candidates) != 1 or not expected[name]:
            raise Drift(
                f"{definition}: expected the parameter `{name}`, found ({', '.join(actual)})"
            )
        renamed[name] = candidates[0]
        del actual[candidates[0]]
    return renamed


def get_annotations(definition: Definition) -> dict[str, str]:
    """Return the annotation of each parameter of `definition`, without quotes."""
    if not isinstance(definition.node, FunctionNode):
        return {}
    arguments = definition.node.args
    return {
        parameter.arg: ast.unparse(parameter.annotation).replace("'", "")
        if parameter.annotation
        else ""
        for parameter in (*arguments.posonlyargs, *arguments.args, *arguments.kwonlyargs)
    }


def rename_parameters(edit: Edit, renamed: Mapping[str, str]) -> Edit:
    """Return `edit` with the new parameter names from `renamed`.

    A decorator receives the mapping as keyword arguments, which `around` expects.
    """
    if not renamed:
        return edit
    if isinstance(edit, Decorate):
        keywords = ", ".join(f'{name}="{new}"' for name, new in renamed.items())
        return Decorate(f"{edit.code}({keywords})")
    name_pattern = re.compile(rf"(?<![.\w])({'|'.join(renamed)})\b(?!=)")
    texts = {key: text for key, text in vars(edit).items() if key in ("code", "pattern")}
    changed = {
        key: name_pattern.sub(lambda match: renamed[match[0]], text) for key, text in texts.items()
    }
    return dataclasses.replace(edit, **changed)  # type: ignore[arg-type]
