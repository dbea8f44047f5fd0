// The architecture-specific operations for AMD CDNA 3 and CDNA 4.
#pragma once

#include <stdint.h>

#if defined(__HIP_DEVICE_COMPILE__)
static_assert(KPATCH_WAVE == 64, "CDNA waves have 64 lanes");
#if defined(__gfx942__) != KPATCH_FNUZ
#error "gfx942 converts to e4m3fnuz, and gfx950 to e4m3fn"
#endif
#endif

namespace kpatch {

// Tells the compiler that `value` is equal in all lanes, so that dependent instructions run on the
// scalar unit.
__device__ __forceinline__ uint32_t make_wave_uniform(uint32_t value) {
  return __builtin_amdgcn_readfirstlane(value);
}

template <int kMask>
__device__ __forceinline__ uint32_t shuffle_xor(uint32_t value) {
  // Bit mode: the source lane is ((lane & offset[4:0]) | offset[9:5]) ^ offset[14:10].
  return __builtin_amdgcn_ds_swizzle(value, kMask << 10 | 0x1F);
}

__device__ __forceinline__ float half_to_float(uint16_t bits) {
  return __builtin_bit_cast(_Float16, bits);
}

__device__ __forceinline__ uint32_t to_fp8x4(float a, float b, float c, float d) {
  const int low = __builtin_amdgcn_cvt_pk_fp8_f32(a, b, 0, false);
  const uint32_t bytes = __builtin_amdgcn_cvt_pk_fp8_f32(c, d, low, true);
  if (KPATCH_FNUZ) return bytes;
  // e4m3fn has two NaN encodings. Clear the sign of a NaN, so that all architectures write 0x7F.
  return bytes & ~(((bytes & 0x7F7F7F7Fu) + 0x01010101u) & 0x80808080u);
}

}  // namespace kpatch
