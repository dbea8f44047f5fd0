"""Bugs that tests inject into the kernel sources. The self-check must detect each one."""

from patches.cache_kernels.builder.build import read_sources

BUGS = {
    "wrong divisor": ("quantize.h", "kFnuz ? 224.f : 448.f", "kFnuz ? 448.f : 224.f"),
    "broken shuffle": ("quantize.h", "exchange_max<8>(", "exchange_max<16>("),
    "no clamp": ("quantize.h", "kFnuz ? 240.f : 448.f", "1e30f"),
    "reciprocal": ("quantize.h", "return value / scale;", "return value * (1.f / scale);"),
    "truncated reciprocal": ("quantize.h", "fmaf(value, high, value * low)", "value * high"),
    "off by one": (
        "cache_ops.cu",
        "offset < params.key_width + params",
        "offset <= params.key_width + params",
    ),
    "partial wave shuffle": (
        "cache_ops.cu",
        "  const uint32_t token =\n",
        "  if (requested_token >= params.token_count) return;\n  const uint32_t token =\n",
    ),
}


def inject_bug(bug):
    """Return the kernel sources with the edit `BUGS[bug]` applied."""
    file, original, replacement = BUGS[bug]
    sources = read_sources()
    assert sources[file].count(original.encode()) == 1
    return sources | {file: sources[file].replace(original.encode(), replacement.encode())}
