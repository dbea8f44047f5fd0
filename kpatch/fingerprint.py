"""Compute the fingerprint of a patched install.

`kpatch status` and a running server both call this module. kpatch installs it into vLLM as run-time
code, so it may import only the standard library.
"""

import hashlib
from collections.abc import Callable, Mapping


def compute_fingerprint(
    hashes: Mapping[str, str | None], get_version: Callable[[str], str | None]
) -> str:
    """Return a hash of the patched files, and of the versions of vLLM and each patched package.

    `hashes` maps the full path of each patched file to its SHA-256 hash, or to None if the file is
    deleted. `get_version` returns the version of a package.
    """
    lines_by_package: dict[str, list[str]] = {"vllm": [str(get_version("vllm"))]}
    for package, _, relative_path in sorted(path.partition("/") for path in hashes):
        lines = lines_by_package.setdefault(package, [f"../{package} {get_version(package)}"])
        lines.append(f"{relative_path} {hashes[f'{package}/{relative_path}']}")
    text = "\n".join(line for lines in lines_by_package.values() for line in lines)
    return hashlib.sha256(text.encode()).hexdigest()[:32]
