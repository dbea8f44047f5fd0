"""The reference implementation of each layout in torch. It shares no code with the kernels."""

from typing import NamedTuple

import torch

from .formats import QUANT_TILE, Fp8Format, Layout


class Operands(NamedTuple):
    """The tensors of one write. The indexer uses neither `rope` nor `scale`."""

    keys: torch.Tensor
    rope: torch.Tensor
    cache: torch.Tensor
    slots: torch.Tensor
    scale: torch.Tensor


def write_cache(layout: Layout, operands: Operands, fp8: Fp8Format) -> None:
    """Write into `given.cache`. All tensors are on the CPU."""
    block_count, block_size, _ = operands.cache.shape
    slots = operands.slots[: len(operands.keys)]
    token_indices = ((slots >= 0) & (slots < block_count * block_size)).nonzero().flatten()
    if len(token_indices) == 0:
        return
    keys, block, row = (
        operands.keys[token_indices],
        slots[token_indices] // block_size,
        slots[token_indices] % block_size,
    )
    cache = operands.cache.view(torch.uint8)
    if layout.is_indexer:
        codes, scales = _encode_indexer_rows(layout, keys, fp8)
        planes = cache.view(block_count, -1)
        start = 0
        for part in (codes, scales):
            end = start + block_size * part.shape[1]
            planes[:, start:end].view(block_count, block_size, -1)[block, row] = part
            start = end
    else:
        rows = _encode_mla_rows(layout, keys, operands.rope[token_indices], operands.scale, fp8)
        cache[block, row] = torch.nn.functional.pad(rows, (0, cache.shape[2] - rows.shape[1]))


def _encode_mla_rows(
    layout: Layout, keys: torch.Tensor, rope: torch.Tensor, scale: torch.Tensor, fp8: Fp8Format
) -> torch.Tensor:
    if layout.is_ds_mla:
        tiles = keys.unflatten(1, (-1, QUANT_TILE))
        scales = _divide_float32(_compute_amax(tiles), fp8.divisor)
        if layout is Layout.DS_MLA_POW2:
            scales = _round_up_to_pow2(scales.clamp(min=1e-4))
        else:
            scales = scales.clamp(min=2.0**-126)
        return torch.cat(
            [_quantize_values(tiles, scales, fp8).flatten(1), *map(_to_bytes, (scales, rope))], 1
        )
    values = torch.cat([keys, rope], 1)
    if layout is Layout.COPY:
        return _to_bytes(values)
    return _quantize_values(values, scale.item() if layout is Layout.FP8 else 1.0, fp8)


def _encode_indexer_rows(
    layout: Layout, keys: torch.Tensor, fp8: Fp8Format
) -> tuple[torch.Tensor, torch.Tensor]:
    tiles = keys.unflatten(1, (-1, QUANT_TILE))
    scales = _divide_float32(_compute_amax(tiles).clamp(min=1e-4), fp8.divisor)
    if layout is not Layout.INDEXER:
        scales = _round_up_to_pow2(scales)
    codes = _quantize_values(tiles, scales, fp8).flatten(1)
    if layout is Layout.INDEXER_MX:
        exponents = (scales.view(torch.int32) >> 23).to(torch.uint8)
        return codes, exponents.repeat(1, 1, 4).flatten(1)
    return codes, _to_bytes(scales)


def _compute_amax(tiles: torch.Tensor) -> torch.Tensor:
    magnitudes = tiles.float().abs()
    return magnitudes.masked_fill(magnitudes.isnan(), 0).amax(-1, keepdim=True)


def _divide_float32(values: torch.Tensor, divisor: torch.Tensor | float) -> torch.Tensor:
    """Return the IEEE float32 quotient.

    Dividing in float64 gives that result even if torch multiplies by a reciprocal.
    """
    return (values.double() / torch.as_tensor(divisor, dtype=torch.float64, device="cpu")).float()


def _round_up_to_pow2(scales: torch.Tensor) -> torch.Tensor:
    fraction, _ = torch.frexp(scales)
    return torch.where((fraction == 0.5) | scales.isinf(), scales, scales / fraction)


def _quantize_values(
    values: torch.Tensor, scale: torch.Tensor | float, fp8: Fp8Format
) -> torch.Tensor:
    quotients = _divide_float32(values, scale)
    codes = quotients.clamp(-fp8.limit, fp8.limit).to(fp8.dtype).view(torch.uint8)
    invalid = quotients.isnan() if fp8.saturates_infinity else ~quotients.isfinite()
    return codes.masked_fill(invalid, fp8.nan)


def _to_bytes(rows: torch.Tensor) -> torch.Tensor:
    return (
        rows.flatten().view(torch.uint8).view(len(rows), rows.numel() // len(rows) * rows.itemsize)
    )
