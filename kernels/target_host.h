// The architecture-specific operations for the host emulation.
#pragma once

#include <math.h>
#include <stdint.h>

#include "host_runtime.h"

namespace kpatch {

inline uint32_t make_wave_uniform(uint32_t value) { return value; }

template <int kMask>
inline uint32_t shuffle_xor(uint32_t value) {
  return emulation::exchange_value(value, kMask);
}

inline float half_to_float(uint16_t bits) {
  const uint32_t sign = (bits & 0x8000u) << 16;
  const uint32_t magnitude = bits & 0x7FFFu;
  if (magnitude >= 0x7C00) return __uint_as_float(sign | 0x7F800000u | magnitude << 13);
  if (magnitude >= 0x0400) return __uint_as_float(sign | ((magnitude << 13) + (112u << 23)));
  return __uint_as_float(sign | __float_as_uint(magnitude * 0x1p-24f));
}

// Rounds to nearest even. Like AMD's instruction it does not saturate, so that tests detect a
// missing clamp.
inline uint32_t to_fp8(float value) {
  constexpr int kBias = KPATCH_FNUZ ? 8 : 7;
  constexpr uint32_t kNan = KPATCH_FNUZ ? 0x80 : 0x7F;
  constexpr uint32_t kLargest = KPATCH_FNUZ ? 0x7F : 0x7E;
  constexpr uint32_t kSmallestNormal = (128u - kBias) << 23;

  const uint32_t magnitude = __float_as_uint(value) & 0x7FFFFFFFu;
  uint32_t code;
  if (magnitude < kSmallestNormal) {
    code = static_cast<uint32_t>(rintf(fabsf(value) * (1 << (kBias + 2))));
  } else {
    const uint32_t rebased = magnitude - kSmallestNormal + (1u << 23);
    code = (rebased + 0x7FFFF + (rebased >> 20 & 1)) >> 20;
  }
  if (code > kLargest) return kNan;
  if (KPATCH_FNUZ && code == 0) return 0;
  return code | (__float_as_uint(value) >> 24 & 0x80);
}

inline uint32_t to_fp8x4(float a, float b, float c, float d) {
  return to_fp8(a) | to_fp8(b) << 8 | to_fp8(c) << 16 | to_fp8(d) << 24;
}

}  // namespace kpatch
