"""Replace the MLA and indexer KV cache write kernels with bit-exact, vectorized ones.

vLLM's kernels use eight waves for an MLA token and move two bytes per lane. With float16 input they
compute a tile's maximum over raw bits and round twice, and with float32 indexer input they write
wrong values. The new kernels are compiled by `apply`, run a self-check on each device before first
use, and pass every unsupported call to vLLM's kernel. KPATCH_KERNELS=0 disables them.
"""

import hashlib
import json
from functools import partial
from operator import attrgetter
from pathlib import Path

from kpatch import Check, Inapplicable, KpatchError, Tree
from kpatch.api.hooks import find_module_of

from .builder.architectures import SUPPORTED, Architecture, find_architecture
from .builder.build import build_hip_stub, build_library, read_sources
from .builder.scale_rules import infer_scale_rules
from .builder.wrappers import insert_kpatch_call

_PATCH_DIRECTORY = Path(__file__).parent
_INSTALL_PATH = "_kpatch/cache_ops"
_WRAPPERS_PATH = "_custom_ops.py"
_CALLER_PATH = "v1/attention/backend.py"
_HIP_STUB = "lib/hip-stub.so"

EDITS = (
    "The wrappers concat_and_cache_mla and indexer_k_quant_and_cache in _custom_ops.py pass each "
    "call to vllm/_kpatch/cache_ops/ first, which contains a library for each architecture."
)
UPSTREAM = "Not upstream: vLLM 0.36.0 has the same kernels, with the same float16 bugs."
REMOVE_WHEN = "vLLM's own cache kernels are vectorized, and correct for float16 and float32."
REPLACED_OPS = ("concat_and_cache_mla", "indexer_k_quant_and_cache")
CHECKS = (Check("cache-kernels", script=_PATCH_DIRECTORY / "check.py"),)


def edit(tree: Tree) -> None:
    ops_module = find_module_of(tree, "_custom_ops:concat_and_cache_mla")
    ops_module = ops_module or tree.find_module(_WRAPPERS_PATH)
    if ops_module is None:
        raise Inapplicable(f"there is no vllm/{_WRAPPERS_PATH}")
    # 0.14.1 is the first release with the current cache ops, and the first without copy_blocks_mla.
    if ops_module.find_function("copy_blocks_mla"):
        raise Inapplicable("its cache ops are older than those of vLLM 0.14.1")
    architectures = _select_architectures(tree)

    mla_wrapper = ops_module.function("concat_and_cache_mla")
    has_skip_scale = "skip_scale" in mla_wrapper.parameters
    # A renamed skip_scale would be treated as a new argument, and select the wrong scale rules.
    if not has_skip_scale and tree.exists(_CALLER_PATH) and "skip_scale" in tree.read(_CALLER_PATH):
        raise mla_wrapper.drift(
            f"expected the parameter `skip_scale` of vllm/{_CALLER_PATH}, found none"
        )
    insert_kpatch_call(
        mla_wrapper,
        ("kv_c", "k_pe", "kv_cache", "slot_mapping", "kv_cache_dtype", "scale"),
        ["skip_scale"],
    )
    insert_kpatch_call(
        ops_module.function("indexer_k_quant_and_cache"),
        ("k", "kv_cache", "slot_mapping", "quant_block_size", "kv_cache_dtype"),
    )
    ops_module.ensure_import("from vllm._kpatch import cache_ops")

    # The grouped op indicates the age of a tree only if the tree has no skip_scale.
    has_grouped_op = (
        has_skip_scale or ops_module.find_function("concat_and_cache_mla_grouped") is not None
    )
    scale_rules = infer_scale_rules(
        tree.version, has_grouped_op=has_grouped_op, has_skip_scale=has_skip_scale
    )
    if unknown_formats := " and ".join(name for name, rule in scale_rules.items() if rule is None):
        tree.note(f"vLLM's kernel writes {unknown_formats}: the scale rule is unknown")
    tree.install(_PATCH_DIRECTORY / "cache_ops")
    tree.add(f"{_INSTALL_PATH}/manifest.json", _render_manifest(architectures, scale_rules))
    _add_libraries(tree, set(architectures.values()))


def _select_architectures(tree: Tree) -> dict[str, Architecture]:
    requested = tree.architectures
    if not requested.names:
        raise Inapplicable(
            "no GPU architecture is known; name one with --arch (gfx942 for MI300X, sm_90, or "
            "host for no GPU)"
        )
    architectures = {
        name: architecture for name in requested.names if (architecture := find_architecture(name))
    }
    unsupported_names = ", ".join(name for name in requested.names if name not in architectures)
    if unsupported_names and requested.named:
        raise KpatchError(
            f"The cache kernels do not support {unsupported_names}.",
            hint=f"They support {SUPPORTED}. Select one of these with --arch, or keep vLLM's "
            "kernels with --skip cache-kernels.",
        )
    if not architectures:
        raise Inapplicable(
            f"no kernels for {unsupported_names} (from {requested.origin}), only for {SUPPORTED}"
        )
    tree.note(f"for {', '.join(architectures)}")
    if unsupported_names:
        tree.note(f"vLLM's kernels are used for {unsupported_names} (from {requested.origin})")
    return architectures


def _render_manifest(
    architectures: dict[str, Architecture], scale_rules: dict[str, bool | None]
) -> str:
    entries = {
        name: {
            "fp8": architecture.fp8,
            "library": architecture.file,
            "emulation": architecture.emulation.file,
        }
        for name, architecture in architectures.items()
    }
    content = {"scale_rules": scale_rules, "architectures": entries}
    return json.dumps(content, indent=2) + "\n"


def _add_libraries(tree: Tree, architectures: set[Architecture]) -> None:
    """Add each library and its host build, so that `verify` needs neither a GPU nor a compiler."""
    builder_sources = [
        (_PATCH_DIRECTORY / "builder" / name).read_bytes()
        for name in ("build.py", "architectures.py")
    ]
    recipe = hashlib.sha256(repr((read_sources(), builder_sources)).encode()).hexdigest()
    emulations = {architecture.emulation for architecture in architectures}
    for architecture in sorted(architectures | emulations, key=attrgetter("name")):
        tree.add_built(
            f"{_INSTALL_PATH}/{architecture.file}",
            partial(build_library, architecture),
            recipe=recipe,
            summary=f"cache kernels compiled for {architecture.name}",
        )
    if any(architecture.platform == "amd" for architecture in architectures):
        summary = "a HIP runtime with no device, for `kpatch verify`"
        tree.add_built(
            f"{_INSTALL_PATH}/{_HIP_STUB}", build_hip_stub, recipe=recipe, summary=summary
        )
