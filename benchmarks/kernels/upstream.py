"""Extract vLLM's cache kernels from its sdist, and compile them for gfx942 with kpatch's flags."""

import re
import struct
from pathlib import Path

from kpatch.native import toolchain
from kpatch.native.source_options import SourceOptions
from kpatch.native.sources import BuildIdentity, fetch_sources
from kpatch.paths import KERNELS
from patches.cache_kernels.builder.architectures import find_architecture
from patches.cache_kernels.builder.build import find_hip, get_hip_flags
from patches.cache_kernels.cache_ops.formats import Layout

from .code_object import read_kernels
from .libraries import HOST, save_temporary_file

_MLA = "concat_and_cache_mla_kernel"
_DS_MLA = "concat_and_cache_ds_mla_kernel"
_INDEXER = "indexer_k_quant_and_cache_kernel"
_COPY_TYPES = "Bf16, Bf16, Fp8KVCacheDataType::kAuto"
_FP8_TYPES = "Bf16, uint8_t, Fp8KVCacheDataType::kFp8E4M3"


def read_source(release):
    """Return the cache_kernels.cu of the version `release`."""
    directory = fetch_sources(BuildIdentity(release), SourceOptions())
    return next(directory.glob("csrc/**/cache_kernels.cu")).read_text()


class UpstreamKernels:
    def __init__(self, source, library=None):
        """Read the bfloat16 kernels from `library`, or else compile them from `source`."""
        self._definitions = {
            name: _extract_definition(source, name) for name in (_MLA, _DS_MLA, _INDEXER)
        }
        skip_scale = ", false" * ("skip_scale" in self._definitions[_MLA])
        instances = [
            f"{_MLA}<{_COPY_TYPES}{skip_scale}>",
            f"{_MLA}<{_FP8_TYPES}{skip_scale}>",
            f"{_DS_MLA}<{_FP8_TYPES}>",
            f"{_INDEXER}<{_FP8_TYPES}>",
        ]
        instantiations = f"void* used[] = {{{', '.join(f'(void*){name}' for name in instances)}}};"
        text = "\n".join(
            ['#include "upstream_support.h"', *self._definitions.values(), instantiations]
        )
        self._kernels = {
            symbol: kernel
            for symbol, kernel in read_kernels(library or _compile_source(text)).items()
            if re.search("I(4Bf16|14__hip_bfloat16)", symbol)
        }
        has_pow2_scales = "exp2f" in self._definitions[_DS_MLA]
        self.ds_mla_layout = Layout.DS_MLA_POW2 if has_pow2_scales else Layout.DS_MLA
        self.has_mxfp8 = "use_mx_scale" in self._definitions[_INDEXER]

    def get_launch_arguments(self, layout, operands):
        """Return the kernel, grid, block and packed arguments that vLLM's host code would use."""
        if layout.is_indexer:
            name, block = _INDEXER, (32, 4)
        else:
            name, block = (_DS_MLA, (96, 1)) if layout.is_ds_mla else (_MLA, (512, 1))
        data_type = f"Fp8KVCacheDataTypeE?{int(layout is not Layout.COPY)}"
        (kernel,) = (
            kernel
            for symbol, kernel in self._kernels.items()
            if name in symbol and re.search(data_type, symbol)
        )
        values = _get_argument_values(layout, operands)
        parameters = re.sub(r"//.*", "", self._definitions[name]).split("(")[1].split(")")[0]
        struct_format, arguments = "", []
        for parameter in parameters.split(","):
            is_64_bit = "*" in parameter or "int64_t" in parameter
            struct_format += "q" if is_64_bit else "?" if "bool" in parameter else "i"
            arguments.append(values[parameter.split()[-1]])
        return kernel, (len(operands.slots), 1), block, struct.pack(struct_format, *arguments)


def _extract_definition(source, name):
    return re.search(rf"template <[^>]*>\n__global__ void {name}\(.*?\n}}\n", source, re.DOTALL)[0]


def _compile_source(text):
    file = save_temporary_file("upstream.hip", text.encode())
    hip = find_hip("gfx942", HOST.python)
    command = [*hip.compiler.command, *get_hip_flags(find_architecture("gfx942"), hip), "-DNDEBUG"]
    command += [f"-I{KERNELS}", f"-I{Path(__file__).parent}", "-c", file, "-o", "upstream.o"]
    toolchain.run_command(command, "compile vLLM's kernels", file.parent)
    return (file.parent / "upstream.o").read_bytes()


def _get_argument_values(layout, operands):
    keys, rope, cache, slots, scale = operands
    return {
        **dict.fromkeys(["k", "kv_c"], keys.data_ptr()),
        **dict.fromkeys(["head_dim", "kv_lora_rank"], keys.shape[1]),
        **dict.fromkeys(["block_size", "cache_block_size"], cache.shape[1]),
        **dict.fromkeys(["block_stride", "cache_block_stride"], cache.stride(0)),
        "k_pe": rope.data_ptr(),
        "kv_cache": cache.data_ptr(),
        "slot_mapping": slots.data_ptr(),
        "scale": scale.data_ptr(),
        "entry_stride": cache.stride(1),
        "cache_stride": cache.shape[2],
        "kv_c_stride": keys.stride(0),
        "k_pe_stride": rope.stride(0),
        "pe_dim": rope.shape[1],
        "quant_block_size": 128,
        "has_rope_tail": True,
        "use_ue8m0": layout is not Layout.INDEXER,
        "use_mx_scale": layout is Layout.INDEXER_MX,
    }
