"""The checks that a library must pass on a device before it writes a real cache."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from .cases import WriteCase, Writer
from .formats import FP8_FORMATS, Fp8Format, Layout
from .library import Library


class SelfCheckError(Exception):
    """The kernels wrote bytes that differ from the reference."""


def iter_cases() -> Iterator[WriteCase]:
    """Yield cases that cover every kernel in the library and every branch on the layout."""
    for dtype in (torch.bfloat16, torch.float16):
        for layout in Layout:
            yield WriteCase(layout, dtype)
            yield WriteCase(layout, dtype, token_count=9, block_size=3, padding=1)
        yield WriteCase(Layout.FP8, dtype, "patterns", scale=7.0)  # Many quotients are exact ties.
        yield WriteCase(Layout.FP8, dtype, "patterns", scale=2.0)
    yield WriteCase(Layout.FP8, values="patterns", scale=7 * 2.0**-130)
    for layout in (Layout.COPY, Layout.FP8, Layout.INDEXER):
        yield WriteCase(layout, torch.float32, token_count=9)
    yield WriteCase(Layout.INDEXER_POW2, torch.float32, token_count=9, padding=1)
    yield WriteCase(Layout.DS_MLA_POW2, token_count=9, rope=0)


def run_self_check(library: Library, device: torch.device) -> int:
    """Run all cases on `device` and return their number. Raise SelfCheckError on a mismatch."""
    test_cases = list(iter_cases())
    for case in test_cases:
        if mismatch_count := case.count_mismatches(library.write_cache, library.fp8, device):
            raise SelfCheckError(f"{library.name} wrote {mismatch_count} wrong bytes for {case}")
    return len(test_cases)


def has_different_layout(
    vllm_writer: Writer, layout: Layout, fp8: Fp8Format, device: torch.device
) -> bool:
    """Return whether vLLM's kernel writes this format differently from `layout`.

    vLLM has changed layouts without changing its Python code, so this function runs the kernel. The
    input values trigger none of its known bugs.
    """
    case = WriteCase(layout, values="exact", token_count=4, padding=0, scale=0.5)
    try:
        actual = case.run_writer(vllm_writer, device)
    except (AttributeError, RuntimeError):  # The op is missing, or it rejects the format.
        return False
    # Before 0.16, ds_mla also divided by 448 on gfx942. That is a bug in the same layout.
    accepted_formats = fp8, replace(fp8, divisor=FP8_FORMATS["e4m3fn"].divisor)
    return not any(
        torch.equal(actual, case.compute_expected(accepted_format))
        for accepted_format in accepted_formats
    )
