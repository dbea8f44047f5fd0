"""Recreate installs that earlier releases of kpatch patched, from their differences to vLLM.

- Commit 2fec7f7, on 0.19.1: `apply --only aiter-causal --only kimi-history-ids`, with the diff of
  `make_mixed_diff` as `tweak.patch`.
- Commit 0fe4dd2, on 0.35.0: `apply --skip cache-kernels`.
- Commit f8b4cc8, on 0.36.0: `apply --skip cache-kernels`.

Each JSON fixture maps a changed file to null if it was deleted. Otherwise it has a source file of
the release and a list of segments: new text, or a range of that source file's lines. Never
regenerate the fixtures.
"""

import gzip
import json
from pathlib import Path

from tests.support import replace_file

FIRST_RELEASE_PATCHES = ("aiter-causal", "kimi-history-ids", "tweak")
# The fixture of each default install, and the version of vLLM that it applies to.
DEFAULT_INSTALLS = [("second-release.json.gz", "0.35.0"), ("third-release.json.gz", "0.36.0")]


def patch_as_first_release(root):
    return _restore_install(root, Path(__file__).with_name("first-release.json").read_bytes())


def patch_as_default_install(root, fixture_name):
    compressed = Path(__file__).with_name(fixture_name).read_bytes()
    return _restore_install(root, gzip.decompress(compressed))


def _restore_install(root, data):
    """Apply the stored differences to `root`, and return the fingerprint that kpatch printed."""
    fixture = json.loads(data)
    contents = {
        path: recipe and _build_content(root, *recipe) for path, recipe in fixture["files"].items()
    }
    for path, data in contents.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        if data is None:
            (root / path).unlink()
        else:
            replace_file(root / path, data)
    return fixture["fingerprint"]


def _build_content(root, source, segments):
    lines = (root / source).read_bytes().splitlines(True) if source else []
    return b"".join(
        segment.encode() if isinstance(segment, str) else b"".join(lines[slice(*segment)])
        for segment in segments
    )
