// A replacement for the headers that vLLM's kernels include (hip_fp8.h, hip_bf16.h), which need a
// full ROCm installation. It supports bfloat16 input on gfx942 with the fewest possible
// instructions, so that it does not increase vLLM's counts.
#include <hip/hip_runtime.h>

#include <cfloat>

struct Bf16 {
  uint16_t bits;
  __device__ operator float() const { return __builtin_bit_cast(float, uint32_t{bits} << 16); }
};

enum class Fp8KVCacheDataType { kAuto, kFp8E4M3 };
constexpr float kFp8ScaleDivisor = 224.f;

namespace fp8 {
template <class Out, class In, Fp8KVCacheDataType>
__device__ Out scaled_convert(In value, float scale) {
  float quotient = value / scale;
  if (__builtin_isfinite(quotient)) quotient = __builtin_amdgcn_fmed3f(quotient, 240.f, -240.f);
  return __builtin_amdgcn_cvt_pk_fp8_f32(quotient, quotient, 0, false);
}
}  // namespace fp8

#define VLLM_SHFL_XOR_SYNC_WIDTH __shfl_xor
#define __shfl_xor_sync(lanes, value, mask) __shfl_xor(value, mask)
#define log2f __builtin_log2f

struct GroupSize {
  __device__ GroupSize()
      : x(__builtin_amdgcn_workgroup_size_x()), y(__builtin_amdgcn_workgroup_size_y()) {}
  uint32_t x, y;
};
#define blockDim GroupSize()
