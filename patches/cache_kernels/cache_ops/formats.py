"""The cache layouts and FP8 formats, and the mapping from vLLM's format names to layouts."""

from dataclasses import dataclass
from enum import Enum, auto

import torch

QUANT_TILE = 128
"""The number of values that share a dynamic scale."""


class Layout(Enum):
    """A cache layout. The lowercase names are the op names in kernels/binding.cpp."""

    COPY = auto()
    FP8 = auto()
    FP8_UNSCALED = auto()
    DS_MLA = auto()
    DS_MLA_POW2 = auto()
    INDEXER = auto()
    INDEXER_POW2 = auto()
    INDEXER_MX = auto()

    @property
    def is_ds_mla(self) -> bool:
        return self in (Layout.DS_MLA, Layout.DS_MLA_POW2)

    @property
    def is_indexer(self) -> bool:
        return self in (Layout.INDEXER, Layout.INDEXER_POW2, Layout.INDEXER_MX)


@dataclass(frozen=True)
class Fp8Format:
    """An FP8 encoding. Values saturate at `limit`, and a dynamic scale is amax / `divisor`."""

    dtype: torch.dtype
    limit: float
    divisor: float
    nan: int
    saturates_infinity: bool


FP8_FORMATS = {
    "e4m3fn": Fp8Format(torch.float8_e4m3fn, 448.0, 448.0, nan=0x7F, saturates_infinity=True),
    "e4m3fnuz": Fp8Format(torch.float8_e4m3fnuz, 240.0, 224.0, nan=0x80, saturates_infinity=False),
}


@dataclass(frozen=True)
class ScaleRules:
    """The scale rules of the installed vLLM. A field is None if its rule is unknown."""

    pow2_ds_mla_scales: bool | None
    mxfp8_scales: bool | None

    def get_mla_layout(self, kv_cache_dtype: str, skip_scale: bool) -> Layout | None:
        """Return the layout for `kv_cache_dtype`, or None if vLLM's kernel must write it."""
        if kv_cache_dtype in ("auto", "float16", "bfloat16"):
            return Layout.COPY
        if kv_cache_dtype in ("fp8", "fp8_e4m3"):
            return Layout.FP8_UNSCALED if skip_scale else Layout.FP8
        if kv_cache_dtype == "fp8_ds_mla" and self.pow2_ds_mla_scales is not None:
            return Layout.DS_MLA_POW2 if self.pow2_ds_mla_scales else Layout.DS_MLA
        return None

    def get_indexer_layout(self, scale_format: str) -> Layout | None:
        """Return the layout for `scale_format`, or None if vLLM's kernel must write it."""
        if scale_format == "ue8m0":
            return Layout.INDEXER_POW2
        if scale_format == "mxfp8" and self.mxfp8_scales is not False:
            return Layout.INDEXER_MX if self.mxfp8_scales else None
        return Layout.INDEXER
