// The per-lane operations that all architectures share: load, convert to float, scale, and convert
// to FP8.
#pragma once

#if defined(__HIPCC__)
#include "target_amd.h"
#elif defined(__CUDACC__)
#include "target_nvidia.h"
#else
#include "target_host.h"
#endif

namespace kpatch {

constexpr bool kFnuz = KPATCH_FNUZ;
constexpr float kFp8Limit = kFnuz ? 240.f : 448.f;
constexpr float kScaleDivisor = kFnuz ? 224.f : 448.f;

constexpr uint32_t kLaneValues = 8;  // 16 bytes of 16-bit input

template <uint32_t kCount>
struct alignas(kCount < 4 ? 4 * kCount : 16) Words {
  uint32_t word[kCount];
};

// With kAligned, an access is one instruction. Without it, any address is allowed.
template <class T, bool kAligned = true>
__device__ __forceinline__ T load(const char* source) {
  if (kAligned) return *reinterpret_cast<const T*>(source);
  T value;
  __builtin_memcpy(&value, source, sizeof value);
  return value;
}

template <bool kAligned = true, class T>
__device__ __forceinline__ void store(char* destination, const T value) {
  if (kAligned) {
    *reinterpret_cast<T*>(destination) = value;
  } else {
    __builtin_memcpy(destination, &value, sizeof value);
  }
}

struct Bfloat16 {
  using Bits = uint16_t;
  static __device__ __forceinline__ float to_float(Bits bits) {
    return __uint_as_float(static_cast<uint32_t>(bits) << 16);
  }
};

struct Float16 {
  using Bits = uint16_t;
  static __device__ __forceinline__ float to_float(Bits bits) { return half_to_float(bits); }
};

struct Float32 {
  using Bits = uint32_t;
  static __device__ __forceinline__ float to_float(Bits bits) { return __uint_as_float(bits); }
};

// The values of one lane, in their memory representation.
template <class InputType>
using Packed = Words<kLaneValues * sizeof(typename InputType::Bits) / 4>;

struct Values {
  float value[kLaneValues];
};

template <class InputType>
__device__ __forceinline__ Values to_float(const Packed<InputType>& packed) {
  constexpr uint32_t kPerWord = 4 / sizeof(typename InputType::Bits);
  Values values;
  for (uint32_t i = 0; i < kLaneValues; ++i) {
    const uint32_t word = packed.word[i / kPerWord];
    values.value[i] =
        InputType::to_float(static_cast<typename InputType::Bits>(word >> i % kPerWord * 16));
  }
  return values;
}

// Clamps `quotient` to the FP8 range. Infinity becomes NaN for e4m3fnuz and saturates for e4m3fn.
// NaN is preserved.
__device__ __forceinline__ float saturate(float quotient) {
  const float clamped = fminf(fmaxf(quotient, -kFp8Limit), kFp8Limit);
  if (kFnuz) return quotient * 0.f + clamped;
  return quotient != quotient ? quotient : clamped;
}

// IEEE division. In general, multiplication by the reciprocal rounds differently.
struct DivideBy {
  float scale;
  __device__ __forceinline__ float operator()(float value) const { return value / scale; }
};

// Division by a power of two. Multiplication by its reciprocal is exact, and needs a tenth of the
// instructions.
struct DivideByPow2 {
  float reciprocal;
  __device__ __forceinline__ explicit DivideByPow2(float scale) : reciprocal(1.f / scale) {}
  __device__ __forceinline__ float operator()(float value) const { return value * reciprocal; }
};

// Also returns true for zero and infinity, whose reciprocals give the exact quotient too.
__device__ __forceinline__ bool is_pow2(float scale) {
  return (__float_as_uint(scale) & 0x7FFFFF) == 0;
}

// Division of many 16-bit values by one scale, whose reciprocal is stored as the sum of two floats.
// The result is not always the IEEE quotient, but it always rounds to the same FP8 value.
// tests/kernels/all_quotients.cpp checks this for every value and scale.
struct DivideByReciprocalPair {
  float high, low;
  __device__ __forceinline__ explicit DivideByReciprocalPair(float scale) {
    // Rounding toward zero gives both parts the same sign, which preserves infinities and -0.
    const float nearest = 1.f / scale;
    high = __uint_as_float(__float_as_uint(nearest) - (fmaf(-scale, nearest, 1.f) <= 0.f));
    low = fmaf(-scale, high, 1.f) * nearest;
  }
  __device__ __forceinline__ float operator()(float value) const {
    return fmaf(value, high, value * low);
  }
};

// Returns whether neither part of the reciprocal of `scale` overflows or underflows.
__device__ __forceinline__ bool fits_reciprocal_pair(float scale) {
  return fabsf(scale) >= 0x1p-96f && fabsf(scale) <= 0x1p64f;
}

// Division by a very small or very large scale. It multiplies the value and the scale by the same
// power of two. If that makes a value overflow or underflow, the quotient does too.
struct DivideWithRescaling {
  float factor;
  DivideByReciprocalPair divide;
  __device__ __forceinline__ explicit DivideWithRescaling(float scale)
      : factor(fabsf(scale) < 1.f ? 0x1p64f : 0x1p-64f), divide(scale * factor) {}
  __device__ __forceinline__ float operator()(float value) const { return divide(value * factor); }
};

__device__ __forceinline__ float round_up_to_pow2(float scale) {
  return __uint_as_float((__float_as_uint(scale) + 0x7FFFFF) & 0x7F800000);
}

template <class Divide>
__device__ __forceinline__ Words<2> quantize(const Values& values, Divide divide) {
  float quotients[kLaneValues];
  for (uint32_t i = 0; i < kLaneValues; ++i) quotients[i] = saturate(divide(values.value[i]));
  return {{to_fp8x4(quotients[0], quotients[1], quotients[2], quotients[3]),
           to_fp8x4(quotients[4], quotients[5], quotients[6], quotients[7])}};
}

template <int kMask>
__device__ __forceinline__ uint32_t exchange_max(uint32_t value) {
  const uint32_t other_value = shuffle_xor<kMask>(value);
  return other_value > value ? other_value : value;
}

// Returns the largest magnitude in the 16 lanes of a tile, ignoring NaN. All lanes of the wave must
// call this function.
__device__ __forceinline__ float reduce_tile_amax(const Values& values) {
  // The result of fmaxf for a signaling NaN depends on the compiler and the architecture.
  float amax = 0.f;
  for (const float value : values.value) amax = fabsf(value) > amax ? fabsf(value) : amax;
  // Floats that are neither negative nor NaN have the same order as their bit patterns.
  const uint32_t quad_max = exchange_max<2>(exchange_max<1>(__float_as_uint(amax)));
  return __uint_as_float(exchange_max<8>(exchange_max<4>(quad_max)));
}

}  // namespace kpatch
