"""vLLM's native sources, and a diff to them."""

import difflib

from kpatch.native.source_options import SourceOptions
from kpatch.native.sources import BuildIdentity, fetch_sources
from tests.support import copy_release, get_vllm_python

CACHE_KERNELS = "csrc/cache_kernels.cu"


def fetch_release_sources(release):
    return fetch_sources(BuildIdentity(release), SourceOptions())


def copy_release_with_libraries(release, directory):
    """Copy `release`, with symbolic links to the compiled libraries in its shared environment."""
    copy_release(release, directory)
    for library in get_vllm_python(release).parent.parent.glob("lib/*/site-packages/vllm/*.so"):
        (directory / "vllm" / library.name).symlink_to(library)
    return directory


def write_cache_kernels_diff(path, old_text, new_text):
    """Write a diff to 0.36.0's cache_kernels.cu that replaces the only occurrence of `old_text`."""
    source = (fetch_release_sources("0.36.0") / CACHE_KERNELS).read_text()
    assert source.count(old_text) == 1
    versions = (text.splitlines(True) for text in (source, source.replace(old_text, new_text)))
    path.parent.mkdir(parents=True, exist_ok=True)
    lines = difflib.unified_diff(*versions, f"a/{CACHE_KERNELS}", f"b/{CACHE_KERNELS}")
    path.write_text("".join(lines))
