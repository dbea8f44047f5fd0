"""Load a built library and register its ops with the torch that is running."""

import ctypes
import hashlib
import itertools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from .formats import Fp8Format, Layout
from .reference import Operands

# These status codes match kernels/write_params.h.
WRITTEN = 0
UNSUPPORTED = -1

Op = Callable[..., int]

_SymbolFinder = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p)
_namespace_ids = itertools.count()


def raise_unless_unsupported(status: int) -> bool:
    """Return False for the status UNSUPPORTED, and raise RuntimeError for an error code."""
    if status != UNSUPPORTED:
        raise RuntimeError(
            f"kpatch's cache kernel did not launch (runtime error {status}). "
            "Set KPATCH_KERNELS=0 to use vLLM's kernels."
        )
    return False


def find_torch_symbol(name: str) -> int | None:
    """Return the address of the C function `name` in torch's libraries or their dependencies."""
    try:
        return ctypes.cast(ctypes.CDLL(torch._C.__file__)[name], ctypes.c_void_p).value
    except AttributeError:  # ctypes raises this for a missing symbol.
        return None


def export_hip_runtime() -> bool:
    """Make torch's HIP runtime visible to libraries that load later. Return False if it has none.

    A gfx library is not linked to a runtime, because a second runtime could not use torch's
    streams.
    """
    address = find_torch_symbol("hipLaunchKernel")
    if address is None:
        return False
    symbol_info = (ctypes.c_char_p * 4)()  # Dl_info, whose first field is the file name.
    ctypes.CDLL("libdl.so.2").dladdr(ctypes.c_void_p(address), symbol_info)
    ctypes.CDLL(os.fsdecode(symbol_info[0] or b""), mode=os.RTLD_NOLOAD | os.RTLD_GLOBAL)
    return True


def open_library(path: Path) -> ctypes.CDLL:
    """Verify the SHA-256 at the end of `path` and load it. A corrupt file can crash the loader."""
    data = path.read_bytes()
    digest_size = hashlib.sha256().digest_size
    if hashlib.sha256(data[:-digest_size]).digest() != data[-digest_size:]:
        raise OSError(f"{path} is damaged: its SHA-256 does not match")
    return ctypes.CDLL(str(path))


class Library:
    """A loaded library with one op per layout. An op returns WRITTEN, UNSUPPORTED or an error."""

    def __init__(
        self,
        path: Path,
        fp8: Fp8Format,
        find_symbol: Callable[[str], int | None] = find_torch_symbol,
    ) -> None:
        self.name = path.stem
        self.fp8 = fp8
        register = open_library(path).kpatch_register
        register.restype = ctypes.c_char_p
        namespace = f"{__name__.replace('.', '_')}_{next(_namespace_ids)}"
        if error := register(
            namespace.encode(), _SymbolFinder(lambda name: find_symbol(name.decode()))
        ):
            raise OSError(f"{path}: {error.decode()}")
        ops = getattr(torch.ops, namespace)
        self.ops = {
            layout: _get_dispatcher_entry(getattr(ops, layout.name.lower()).default)
            for layout in Layout
        }

    def write_cache(self, layout: Layout, operands: Operands) -> bool:
        """Write `operands` in `layout`. Return False if the kernels do not support the call."""
        arguments = (
            (operands.keys, operands.cache, operands.slots) if layout.is_indexer else operands
        )
        status = self.ops[layout](*arguments)
        return status == WRITTEN or raise_unless_unsupported(status)


def _get_dispatcher_entry(overload: Any) -> Op:
    """Return the dispatcher's entry point, which skips the Python frame of the OpOverload."""
    try:
        entry: Op = overload._op
    except AttributeError:  # `_op` is private in torch, and only speed depends on it.
        entry = overload
    return entry
