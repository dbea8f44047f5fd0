// Compares DivideByReciprocalPair with IEEE division, for every significand of a 16-bit value and
// of a float32 scale. The exponents have no effect unless a result overflows or underflows.
//
// Prints the number of pairs, and the number of pairs whose FP8 results could differ. Every FP8
// value, rounding boundary and overflow threshold has at most five significant bits. Two adjacent
// floats therefore round to the same FP8 value unless one of them has at most five significant
// bits.
#include <stdio.h>

#include "quantize.h"

static bool has_five_bits(uint32_t bits) { return (bits & 0x7FFFF) == 0; }

int main() {
  constexpr uint32_t kOne = 0x3F800000;
  uint64_t pair_count = 0, mismatch_count = 0;
  for (uint32_t scale_bits = kOne; scale_bits < kOne + (1 << 23); ++scale_bits) {
    const float scale = __uint_as_float(scale_bits);
    const kpatch::DivideByReciprocalPair divide(scale);
    uint32_t scale_mismatch_count = 0;
    for (uint32_t fraction = 0; fraction < 1024; ++fraction) {
      const float value = __uint_as_float(kOne | fraction << 13);
      const uint32_t actual = __float_as_uint(divide(value)),
                     expected = __float_as_uint(value / scale);
      const bool exceeds_one_ulp = actual - expected + 1 > 2;
      scale_mismatch_count += exceeds_one_ulp | ((actual != expected) &
                                                 (has_five_bits(actual) | has_five_bits(expected)));
    }
    pair_count += 1024;
    mismatch_count += scale_mismatch_count;
  }
  printf("%llu %llu\n", static_cast<unsigned long long>(pair_count),
         static_cast<unsigned long long>(mismatch_count));
}
