"""The vector arithmetic of gfx942 and gfx950, on arrays with one uint64 per lane.

Only the instructions that occur in kpatch's and vLLM's cache kernels are implemented.
"""

import operator

import numpy as np

WORD_MASK = 0xFFFFFFFF
LANE_IDS = np.arange(64, dtype=np.uint64)

_CODES = np.arange(129)
# Every e4m3fnuz magnitude, and then 256, where it overflows.
_FP8_VALUES = np.where(_CODES < 8, _CODES * 2.0**-10, (8 + _CODES % 8) * 2.0 ** (_CODES // 8 - 11))


def to_float(bits):
    return bits.astype(np.uint32).view(np.float32)


def to_bits(values):
    return values.astype(np.float32).view(np.uint32).astype(np.uint64)


def to_signed(bits, width=32):
    return bits.astype(np.uint32).view(np.int32) if width == 32 else bits.view(np.int64)


def _find_nearest_code(bits, magnitudes):
    """Return the index of the nearest of `magnitudes`, with ties to even. NaN gives the last."""
    magnitude = np.abs(to_float(bits)).astype(np.float64)
    upper_code = np.clip(np.searchsorted(magnitudes, magnitude), 1, len(magnitudes) - 1)
    midpoint = (magnitudes[upper_code - 1] + magnitudes[upper_code]) / 2
    code = upper_code - ((magnitude < midpoint) | ((magnitude == midpoint) & (upper_code % 2 == 1)))
    return code.astype(np.uint64)


def _to_e4m3fnuz(bits):
    """Round to e4m3fnuz, which has no negative zero. Overflow gives NaN."""
    code = _find_nearest_code(bits, _FP8_VALUES)
    return np.where(code == 128, 0x80, (code | bits >> 24 & 0x80) * (code != 0))


def _to_e4m3fn(bits):
    """Round to e4m3fn, whose exponent bias is 1 lower. Overflow gives NaN, which is code 127."""
    return _find_nearest_code(bits, 2 * _FP8_VALUES[:128]) | bits >> 24 & 0x80


FP8_CONVERSIONS = {"gfx942": _to_e4m3fnuz, "gfx950": _to_e4m3fn}


def apply_truth_table(table, a, b, c):
    """Compute v_bitop3_b32: the bits of `a`, `b` and `c` form the index of a bit of `table`."""
    result = np.zeros_like(a)
    for index in range(8):
        if table >> index & 1:
            result |= (a if index & 4 else ~a) & (b if index & 2 else ~b) & (c if index & 1 else ~c)
    return result


def _wrap_float_operation(function):
    return lambda *sources: to_bits(function(*(to_float(s).astype(np.float64) for s in sources)))


def _compute_fma(a, b, c):
    """Return a * b + c in float64, rounded to odd so that rounding it to float32 is exact FMA."""
    product = a * b
    total = product + c
    rounded_addend = total - product
    rounding_error = (product - (total - rounded_addend)) + (c - rounded_addend)
    needs_adjustment = (np.abs(rounding_error) > 0) & (total.view(np.uint64) & 1 == 0)
    return np.where(
        needs_adjustment, np.nextafter(total, np.copysign(np.inf, rounding_error)), total
    )


def _is_signaling(bits):
    return np.isnan(to_float(bits)) & (bits & 0x400000 == 0)


def _wrap_min_max(function):
    """Apply IEEE mode to `function`: a quiet NaN is ignored, and a signaling NaN gives NaN."""

    def apply_operation(a, b):
        return np.where(
            _is_signaling(a) | _is_signaling(b), 0x7FC00000, _wrap_float_operation(function)(a, b)
        )

    return apply_operation


def _is_in_class(bits, classes):
    """Test each float against the bit mask `classes`.

    From bit 0, the classes are signaling NaN, quiet NaN, and eight from -infinity to +infinity.
    """
    size = np.searchsorted([1, 0x800000, 0x7F800000], (bits & 0x7FFFFFFF).astype(np.int64), "right")
    number = np.where(bits >> 31, 5 - size, 6 + size)
    kind = np.where(np.isnan(to_float(bits)), ~_is_signaling(bits), number)
    return classes >> kind.astype(np.uint64) & 1 != 0


def _compute_median(a, b, c):
    any_nan = np.isnan(a) | np.isnan(b) | np.isnan(c)
    return np.where(any_nan, np.fmin(np.fmin(a, b), c), np.sort([a, b, c], axis=0)[1])


def _permute_bytes(high, low, selectors):
    result = np.zeros_like(low)
    for shift in range(0, 32, 8):
        selector = selectors >> shift & 0xFF
        assert ((selector < 8) | (selector == 12)).all(), "v_perm_b32 selects a sign"
        result |= ((high << 32 | low) >> 8 * (selector & 7) & 0xFF) * (selector < 8) << shift
    return result


def _extract_bit_field(value, start, width):
    return value >> (start & 31) & (1 << (width & 31)) - 1


def _count_bits_below_lane(mask):
    return np.array([(int(m) & (1 << i) - 1).bit_count() for i, m in enumerate(mask)], np.uint64)


_compute_max = _wrap_min_max(np.fmax)

VECTOR_OPERATIONS = {
    "add3_u32": lambda a, b, c: a + b + c,
    "add_lshl_u32": lambda a, b, c: a + b << (c & 31),
    "add_u32": operator.add,
    "alignbit_b32": lambda high, low, shift: (high << 32 | low) >> (shift & 31),
    "and_b32": operator.and_,
    "and_or_b32": lambda a, b, c: a & b | c,
    "ashrrev_i32": lambda shift, a: (to_signed(a) >> to_signed(shift & 31)).astype(np.uint64),
    "bfe_i32": lambda a, start, width: (
        (_extract_bit_field(a, start, width) ^ 1 << width - 1) - (1 << width - 1)
    ),
    "bfe_u32": _extract_bit_field,
    "lshl_add_u32": lambda a, shift, b: (a << (shift & 31)) + b,
    "lshl_add_u64": lambda a, shift, b: (a << (shift & 7)) + b,
    "lshl_or_b32": lambda a, shift, b: a << (shift & 31) | b,
    "lshlrev_b16": lambda shift, a: a << (shift & 15) & 0xFFFF,
    "lshlrev_b32": lambda shift, a: a << (shift & 31),
    "lshlrev_b64": lambda shift, a: a << (shift & 63),
    "lshrrev_b16": lambda shift, a: (a & 0xFFFF) >> (shift & 15),
    "lshrrev_b32": lambda shift, a: a >> (shift & 31),
    "lshrrev_b64": lambda shift, a: a >> (shift & 63),
    "max_u32": np.maximum,
    "mbcnt_hi_u32_b32": lambda mask, a: _count_bits_below_lane(mask << 32) + a,
    "mbcnt_lo_u32_b32": lambda mask, a: _count_bits_below_lane(mask) + a,
    "min_u32": np.minimum,
    "mov_b32": operator.pos,
    "mov_b64": operator.pos,
    "mul_hi_u32": lambda a, b: a * b >> 32,
    "mul_lo_u32": operator.mul,
    "not_b32": operator.invert,
    "or3_b32": lambda a, b, c: a | b | c,
    "or_b32": operator.or_,
    "perm_b32": _permute_bytes,
    "sub_u32": operator.sub,
    "subrev_u32": lambda a, b: b - a,
    "xor_b32": operator.xor,
    # Floats.
    "add_f32": _wrap_float_operation(operator.add),
    "ceil_f32": _wrap_float_operation(np.ceil),
    "cvt_f32_f16": lambda a: to_bits(a.astype(np.uint16).view(np.float16)),
    "cvt_f32_u32": to_bits,
    "cvt_u32_f32": lambda a: (
        np.nan_to_num(to_float(a).astype(float)).clip(0, WORD_MASK).astype(np.uint64)
    ),
    "exp_f32": _wrap_float_operation(np.exp2),
    "fma_f32": _wrap_float_operation(_compute_fma),
    "fmamk_f32": _wrap_float_operation(_compute_fma),
    "ldexp_f32": lambda a, exponent: to_bits(np.ldexp(to_float(a), to_signed(exponent))),
    "log_f32": _wrap_float_operation(np.log2),
    "max3_f32": lambda a, b, c: _compute_max(_compute_max(a, b), c),
    "max_f32": _compute_max,
    "med3_f32": _wrap_float_operation(_compute_median),
    "min_f32": _wrap_min_max(np.fmin),
    "mul_f32": _wrap_float_operation(operator.mul),
    "rcp_f32": _wrap_float_operation(np.reciprocal),
    "rcp_iflag_f32": _wrap_float_operation(np.reciprocal),
    "sub_f32": _wrap_float_operation(operator.sub),
    "trunc_f32": _wrap_float_operation(np.trunc),
    # The compiler's division sequence is assumed correct: its last step returns the IEEE quotient.
    "div_fmas_f32": lambda a, b, c: c,
    "div_fixup_f32": _wrap_float_operation(
        lambda estimate, denominator, numerator: numerator / denominator
    ),
}

# These operations also write a carry mask, which is set where the result exceeds 32 bits.
CARRY_OPERATIONS = {
    "add_co_u32": operator.add,
    "addc_co_u32": lambda a, b, carry: a + b + carry,
    "sub_co_u32": operator.sub,
    "subb_co_u32": lambda a, b, borrow: a - b - borrow,
    "subbrev_co_u32": lambda a, b, borrow: b - a - borrow,
    "subrev_co_u32": lambda a, b: b - a,
    "div_scale_f32": lambda a, denominator, numerator: a,
}

COMPARISONS = {
    "eq": operator.eq,
    "ge": operator.ge,
    "gt": operator.gt,
    "le": operator.le,
    "lg": operator.ne,
    "lt": operator.lt,
    "ne": operator.ne,
    "nge": lambda a, b: ~(a >= b),
    "ngt": lambda a, b: ~(a > b),
    "nle": lambda a, b: ~(a <= b),
    "nlg": lambda a, b: ~((a < b) | (a > b)),
    "nlt": lambda a, b: ~(a < b),
    "u": lambda a, b: np.isnan(a) | np.isnan(b),
}


def compare_lanes(name, a, b):
    _, comparison, kind = name.split("_")
    if comparison == "class":
        return _is_in_class(a, b)
    view = {"f": to_float, "i": lambda bits: to_signed(bits, int(kind[1:])), "u": operator.pos}
    return COMPARISONS[comparison](view[kind[0]](a), view[kind[0]](b))
