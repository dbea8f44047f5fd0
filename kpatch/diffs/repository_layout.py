"""Classify paths by the directory layout of the repositories that diffs come from."""

import re
from collections.abc import Sequence

from kpatch.paths import CSRC

KNOWN_PACKAGES = frozenset(
    {"aiter", "deep_ep", "deep_gemm", "fla", "flash_attn", "flashinfer", "torch", "transformers"}
    | {"triton", "triton_kernels", "xgrammar"}
)
"""Packages that are never resolved to vLLM's vendored copy, even when they are not installed.

Any other installed package can be patched too.
"""
SOURCE_ROOTS = ("src", "python")
SHIPPED_SOURCES = {
    "csrc": ("aiter_meta", "flashinfer/data"),
    "hsa": ("aiter_meta",),
    "include": ("flashinfer/data",),
}
"""Maps a repository directory to its parent in each wheel that compiles it at run time."""

# The directories of all releases, so that one which the installed release lacks is reported as
# drift, and not as a missing package.
_VLLM_DIRECTORIES = frozenset(
    """assets attention benchmarks compilation config core cute_utils device_allocator distributed
    engine entrypoints executor grpc inputs ir kernels logging_utils lora model_executor models
    multimodal parser platforms plugins profiler ray reasoning renderers snapshot spec_decode
    third_party tilelang_utils tokenizers tool_parsers tracing transformers_utils triton_utils usage
    utils v1 vllm_flash_attn worker""".split()  # noqa: SIM905
)
_IGNORABLE_PATH = re.compile(
    r"((op_)?tests?|docs?|examples|benchmarks|tools|docker)/|\.|[^/]*\.(md|rst)$|mkdocs"
)
_BUILD_PATH = re.compile(
    r"(csrc|include|hsa|cmake|requirements|rust|scripts|3rdparty)/"
    r"|(setup\.py|pyproject\.toml|CMakeLists\.txt)$"
)
_NATIVE_BUILD_PATH = re.compile(r"(.*/)?((csrc|cmake)/|(setup\.py|CMakeLists\.txt)$)")
# vLLM's csrc/ has none of these directories, so they identify a diff for AITER without a download.
_AITER_SOURCE_PATH = re.compile(r"csrc/(include|kernels|pybind|(ck|cktile|opus|py|cpp)_[^/]*)/")


def is_vllm_directory(name: str) -> bool:
    return name in _VLLM_DIRECTORIES


def is_ignorable_path(parts: Sequence[str]) -> bool:
    """Return whether the path does not affect a server, so that it can be skipped safely."""
    return bool(_IGNORABLE_PATH.match("/".join(parts)))


def is_build_path(parts: Sequence[str]) -> bool:
    return bool(_BUILD_PATH.match("/".join(parts)))


def is_native_build_path(path: str) -> bool:
    """Return whether the repository file `path` is an input of vLLM's compiled libraries."""
    return bool(_NATIVE_BUILD_PATH.match(path))


def find_vllm_source_path(parts: Sequence[str]) -> str | None:
    """Return the path from `csrc/` on, or None if the file cannot be in vLLM's csrc/ directory."""
    if CSRC not in parts[:-1]:
        return None
    index = parts.index(CSRC)
    path = "/".join(parts[index:])
    is_foreign = is_build_path([*parts[:index], ""]) or _AITER_SOURCE_PATH.match(path)
    return None if is_foreign else path
