"""Test cases for cache writes, which compare a kernel's bytes with the reference's."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch

from . import reference
from .formats import QUANT_TILE, Fp8Format, Layout
from .reference import Operands

Writer = Callable[[Layout, Operands], object]

_CPU = torch.device("cpu")
_RANK, _ROPE = 512, 64


@dataclass(frozen=True)
class WriteCase:
    """The parameters of one cache write with seeded random inputs."""

    layout: Layout
    dtype: torch.dtype = torch.bfloat16
    values: Literal["mixed", "patterns", "exact"] = "mixed"
    """The kind of input values.

    `mixed` has a random magnitude per tile, and includes zeros, infinities and NaN. `patterns` has
    all 65,536 bit patterns of a 16-bit dtype, and ignores `token_count`. `exact` has values that
    FP8 represents without rounding.
    """
    token_count: int = 21
    block_size: int = 16
    width: int = 0
    """The number of key values per token. 0 selects the width that real models use."""
    rope: int = _ROPE
    has_rope_part: bool = True
    """Whether ds_mla rows include the bytes for RoPE values."""
    padding: int = 16
    """The number of unused elements before the first row, and between rows and blocks."""
    scale: float = 0.37
    seed: int = 0

    def create_operands(self, device: torch.device) -> tuple[Operands, torch.Tensor]:
        """Return the operands, and the byte buffer that contains the cache and its padding.

        The values are the same on every device.
        """
        generator = torch.Generator(_CPU).manual_seed(self.seed)
        width = self.width or (QUANT_TILE if self.layout.is_indexer else _RANK)
        keys = self._create_values(width, generator)
        rope = keys.flip(0).repeat(1, self.rope // width + 1)[:, : self.rope]

        block_count = len(keys) // self.block_size + 2
        slot_count = block_count * self.block_size
        slots = torch.randperm(slot_count, generator=generator, device=_CPU)[: len(keys)]
        if self.values == "mixed":
            slots[5::7] = -1
        cache, memory = self._create_cache(block_count, width, generator, device)
        scale = torch.tensor([self.scale], dtype=torch.float32, device=device)
        padded_inputs = self._pad_rows(keys, device), self._pad_rows(rope, device)
        return Operands(*padded_inputs, cache, slots.to(device), scale), memory

    def compute_expected(self, fp8: Fp8Format) -> torch.Tensor:
        """Return the cache's buffer after the reference has written it."""
        operands, memory = self.create_operands(_CPU)
        reference.write_cache(self.layout, operands, fp8)
        return memory

    def run_writer(self, writer: Writer, device: torch.device) -> torch.Tensor:
        """Return the cache's buffer, on the CPU, after `writer` has written it on `device`."""
        operands, memory = self.create_operands(device)
        writer(self.layout, operands)
        return memory.cpu()

    def count_mismatches(self, writer: Writer, fp8: Fp8Format, device: torch.device) -> int:
        """Count the bytes that differ from the reference, inside and outside the written rows."""
        actual = self.run_writer(writer, device)
        return int(torch.count_nonzero(actual ^ self.compute_expected(fp8)))

    def _create_values(self, width: int, generator: torch.Generator) -> torch.Tensor:
        if self.values == "patterns":
            value_count = -(-65536 // width) * width
            bits = torch.arange(value_count, device=_CPU)
            if self.seed:
                bits = torch.randperm(value_count, generator=generator, device=_CPU)
            return bits.to(torch.int16).view(self.dtype).view(-1, width)

        shape = (self.token_count, -(-width // QUANT_TILE), QUANT_TILE)

        def draw_integers(low: int, high: int, *size: int) -> torch.Tensor:
            return torch.randint(low, high, size, generator=generator, device=_CPU).float()

        if self.values == "exact":
            # 5.25 / 224 and 5.25 / 448 are exact, and are not powers of two.
            tiles = 5.25 * draw_integers(-1, 2, *shape) * 2 ** -draw_integers(0, 4, *shape)
        else:
            tiles = torch.randn(shape, generator=generator, dtype=torch.float32, device=_CPU)
            tiles *= 2 ** draw_integers(-20, 13, *shape[:2], 1)
            tiles[2::8, 0, :3] = tiles.new_tensor([math.nan, -0.0, -math.nan])
            tiles[3::8, -1, 17:19] = tiles.new_tensor([math.inf, -math.inf])
        tiles[1::8, 0] = 0
        return tiles.flatten(1)[:, :width].to(self.dtype)

    def _pad_rows(self, rows: torch.Tensor, device: torch.device) -> torch.Tensor:
        """Return `rows` with padding between them, in a buffer that ends with the last row."""
        strides = (rows.shape[1] + self.padding, 1)
        memory = rows.new_full((len(rows) * strides[0],), 777)
        memory.as_strided(rows.shape, strides, self.padding).copy_(rows)
        return memory.to(device).as_strided(rows.shape, strides, self.padding)

    def _create_cache(
        self, block_count: int, width: int, generator: torch.Generator, device: torch.device
    ) -> tuple[torch.Tensor, torch.Tensor]:
        if self.layout.is_indexer:
            row_size = row_stride = width + 4 * width // QUANT_TILE
        else:
            row_size = width + self.rope
            if self.layout.is_ds_mla:
                row_size = width + 4 * width // QUANT_TILE + 2 * _ROPE * self.has_rope_part
            row_stride = row_size + self.padding
        block_stride = self.block_size * row_stride + self.padding
        dtype = self.dtype if self.layout is Layout.COPY else torch.uint8
        size = (self.padding + block_count * block_stride) * dtype.itemsize
        noise = torch.randint(256, (1021,), generator=generator, dtype=torch.uint8, device=_CPU)
        memory = noise.repeat(size // len(noise) + 1)[:size].to(device, copy=True)
        shape, strides = (block_count, self.block_size, row_size), (block_stride, row_stride, 1)
        return memory.view(dtype).as_strided(shape, strides, self.padding), memory
