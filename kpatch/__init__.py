"""Patch an installed vLLM in place. This package exports the API for writing a patch."""

from importlib import import_module
from typing import TYPE_CHECKING

from kpatch.errors import Drift, Inapplicable, KpatchError, Upstream

if TYPE_CHECKING:
    from kpatch.api.host import Host
    from kpatch.api.patch import Check
    from kpatch.api.tree import Tree
else:
    # These are imported on first use. A command that finds the install already patched loads no
    # patch, so it does not need them.
    _LAZY_EXPORTS = {
        "Tree": "kpatch.api.tree",
        "Check": "kpatch.api.patch",
        "Host": "kpatch.api.host",
    }

    def __getattr__(name: str) -> object:
        if name not in _LAZY_EXPORTS:
            raise AttributeError(f"module 'kpatch' has no attribute {name!r}")
        return getattr(import_module(_LAZY_EXPORTS[name]), name)


__version__ = "0.3.0"
__all__ = ["Check", "Drift", "Host", "Inapplicable", "KpatchError", "Tree", "Upstream"]
