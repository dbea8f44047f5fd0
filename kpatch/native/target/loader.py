"""Load the library that kpatch built from diffs to vLLM's native sources.

`vllm/_custom_ops.py` calls `load_library`. The library registers the affected ops again, and the
dispatcher uses the last registration. Every failure raises, because Python code that the same diffs
changed must not run with vLLM's original kernels. This module needs only torch.
"""

import ctypes
import hashlib
import importlib
import json
import re
import sys
import warnings
from collections.abc import Collection, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

LIBRARY_NAME = "rebuilt.so"
_LENGTH_SIZE = 8
_DIGEST_SIZE = hashlib.sha256().digest_size
_HINT = "Run `kpatch apply` again on this install, or `kpatch revert`."


class RebuiltLibraryError(RuntimeError):
    """This is not an ImportError, because vLLM ignores those around optional kernels."""


def append_manifest(library: bytes, manifest: dict[str, Any]) -> bytes:
    """Return `library` followed by `manifest`, its length, and the SHA-256 of all three."""
    encoded = json.dumps(manifest, sort_keys=True).encode()
    content = library + encoded + len(encoded).to_bytes(_LENGTH_SIZE, "little")
    return content + hashlib.sha256(content).digest()


def read_manifest(path: Path) -> dict[str, Any]:
    """Check the SHA-256 of the library at `path`, and return its manifest."""
    try:
        data = memoryview(path.read_bytes())
    except OSError as error:
        raise RebuiltLibraryError(f"Cannot read the rebuilt kernels: {error}. {_HINT}") from None
    content = data[:-_DIGEST_SIZE]
    if hashlib.sha256(content).digest() != data[-_DIGEST_SIZE:]:
        raise RebuiltLibraryError(f"{path} is corrupt: its SHA-256 does not match. {_HINT}")
    length = int.from_bytes(content[-_LENGTH_SIZE:], "little")
    manifest: dict[str, Any] = json.loads(bytes(content[-_LENGTH_SIZE - length : -_LENGTH_SIZE]))
    return manifest


@cache
def load_library() -> str | None:
    """Load the rebuilt library after vLLM's own, and return None.

    If none of the libraries that it overrides can be imported, as on a machine without a GPU
    driver, their ops do not exist. Keep them from being imported later, and return the reason.
    """
    import torch

    path = Path(__file__).with_name(LIBRARY_NAME)
    manifest = read_manifest(path)
    errors = {}
    for module in manifest["modules"]:
        try:
            importlib.import_module(module)
        except ImportError as error:
            errors[module] = f"{module} cannot be imported: {error}"
    if len(errors) == len(manifest["modules"]):
        sys.meta_path.insert(0, _ImportBlocker(errors))
        return "; ".join(errors.values())

    problems = list(errors.values())
    if manifest["torch"] not in (None, re.split(r"[^\d.]", torch.__version__)[0].rstrip(".")):
        problems.append(f"it was built for torch {manifest['torch']}, not {torch.__version__}")
    for name in dict.fromkeys(name for name, _ in manifest["ops"]):
        try:
            op, _, overload = name.partition(".")
            torch._C._dispatch_find_schema_or_throw(op, overload)
        except RuntimeError:
            problems.append(f"the installed vLLM has no op {name}")
    if not problems:
        _consume_override_warning(torch)
        try:
            ctypes.CDLL(str(path))
        except OSError as error:
            problems.append(str(error))
    if problems:
        raise RebuiltLibraryError(f"Cannot load {path}: {'; '.join(problems)}. {_HINT}")
    # Querying a device here would initialize CUDA, after which vLLM cannot fork its workers.
    torch.cuda._lazy_call(partial(_check_devices, torch, manifest["architectures"]))
    return None


class _ImportBlocker:
    """A meta path finder that repeats the import errors in `errors`, by module name."""

    def __init__(self, errors: dict[str, str]) -> None:
        self._errors = errors

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> None:
        if name in self._errors:
            raise ImportError(self._errors[name], name=name)


def _consume_override_warning(torch: Any) -> None:
    """Trigger torch's warning about an overridden kernel, which it issues once per process."""
    library = torch._C._dispatch_library("FRAGMENT", "_kpatch_native", "")
    library.define("override_once() -> ()")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for _ in range(2):
            library.impl("override_once", "CPU", lambda: None)
    library.reset()


def _check_devices(torch: Any, architectures: Collection[str]) -> None:
    for index in range(torch.cuda.device_count()):
        properties = torch.cuda.get_device_properties(index)
        device_architecture = (
            properties.gcnArchName.partition(":")[0]
            if torch.version.hip
            else f"sm_{properties.major}{properties.minor}"
        )
        if not any(_is_compatible(name, device_architecture) for name in architectures):
            raise RebuiltLibraryError(
                f"kpatch rebuilt vLLM's kernels for {', '.join(architectures)}, but GPU {index} "
                f"({properties.name}) is {device_architecture}. "
                f"Run `kpatch apply --arch {device_architecture}`."
            )


def _is_compatible(architecture: str, device_architecture: str) -> bool:
    if not architecture.startswith("sm_"):
        return architecture == device_architecture
    base = architecture.rstrip("af")
    if architecture.endswith("f"):  # A family contains the later minor versions.
        return base[:-1] == device_architecture[:-1] and base <= device_architecture
    return base == device_architecture
