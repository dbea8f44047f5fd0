"""Static scales on both sides of each threshold at which the FP8 kernel selects a division."""

import math

_LARGEST = (2 - 2**-23) * 2.0**127
_POWERS = [2.0**exponent for exponent in (-149, -127, -126, -96, -4, 0, 64, 126, 127)]
_NEAR_POWERS = [power * factor for power in _POWERS[1:] for factor in (1 - 2**-24, 1 + 2**-23)]

EDGE_CASE_SCALES = [
    *(0.01, 1 / 3, 7.0, -0.37, -0.5, 1e-30, 1e30, 3 * 2.0**-149, _LARGEST),
    *(0.0, -0.0, math.inf, -math.inf, math.nan),
    *_POWERS,
    *_NEAR_POWERS,
]
