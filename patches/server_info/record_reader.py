"""Read the fingerprint and the applied patches in a server, where kpatch may not be installed.

The record provides only the list of files. Their current contents are hashed, so that a manual edit
changes the fingerprint.
"""

import hashlib
import json
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from kpatch.fingerprint import compute_fingerprint

_STORE = Path(__file__).parents[1]


class InstallIdentity(NamedTuple):
    fingerprint: str
    patches: list[str]
    """The ids of the applied patches, except those whose files were modified afterwards."""


def read_identity() -> InstallIdentity:
    record = json.loads((_STORE / "record.json").read_bytes())
    entries = record["files"]
    hashes = {path: _hash_file(path) for path in entries}
    changed = {
        path: digest for path, digest in hashes.items() if digest != entries[path]["original"]
    }
    versions = {**record["packages"], "vllm": record["vllm"]}
    intact = {path for path, entry in entries.items() if hashes[path] == entry["written"]}
    patches = [
        patch["id"]
        for patch in record["patches"]
        if patch["status"] == "applied" and intact.issuperset(patch["files"])
    ]
    return InstallIdentity(compute_fingerprint(changed, versions.get), patches)


def _hash_file(path: str) -> str | None:
    package, _, relative_path = path.partition("/")
    spec = find_spec(package)
    for directory in (spec.submodule_search_locations or ()) if spec else ():
        if (file := Path(directory, relative_path)).is_file():
            return hashlib.sha256(file.read_bytes()).hexdigest()
    return None
