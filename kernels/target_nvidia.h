// The architecture-specific operations for NVIDIA GPUs.
#pragma once

#include <cuda_fp16.h>
#include <cuda_fp8.h>
#include <stdint.h>

static_assert(KPATCH_WAVE == 32 && !KPATCH_FNUZ, "NVIDIA has 32-lane warps and e4m3fn");

namespace kpatch {

__device__ __forceinline__ uint32_t make_wave_uniform(uint32_t value) { return value; }

template <int kMask>
__device__ __forceinline__ uint32_t shuffle_xor(uint32_t value) {
  return __shfl_xor_sync(0xFFFFFFFFu, value, kMask);
}

__device__ __forceinline__ float half_to_float(uint16_t bits) {
  return __half2float(__ushort_as_half(bits));
}

// From sm_89, one instruction converts two values. Earlier GPUs convert them in software.
__device__ __forceinline__ uint32_t to_fp8x4(float a, float b, float c, float d) {
  const uint32_t low = __nv_cvt_float2_to_fp8x2(make_float2(a, b), __NV_SATFINITE, __NV_E4M3);
  const uint32_t high = __nv_cvt_float2_to_fp8x2(make_float2(c, d), __NV_SATFINITE, __NV_E4M3);
  return low | high << 16;
}

}  // namespace kpatch
