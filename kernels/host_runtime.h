// An emulation of the CUDA features that cache_ops.cu uses, for a plain C++ compiler.
//
// Lanes run sequentially. A lane that reaches a new shuffle stores its value and stops. When all
// lanes of the wave have done so, each lane restarts and continues past that shuffle. This replay
// needs no threads or additional stacks. It is exact because no kernel reads memory that it writes.
#pragma once

#include <setjmp.h>
#include <stdint.h>
#include <string.h>

#include "write_params.h"

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(threads)

struct dim3 {
  dim3(uint32_t x = 1, uint32_t y = 1) : x(x), y(y) {}
  uint32_t x, y;
};

using cudaStream_t = void*;
enum cudaError_t { cudaSuccess = 0, cudaErrorLaunchFailure = 719 };

inline float __uint_as_float(uint32_t bits) {
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

inline uint32_t __float_as_uint(float value) {
  uint32_t bits;
  memcpy(&bits, &value, sizeof bits);
  return bits;
}

namespace kpatch::emulation {

using Kernel = void (*)(WriteParams);
constexpr uint32_t kMaxShuffles = 16;

struct Wave {
  struct {
    uint32_t x, y;
  } block, thread;
  uint32_t completed_shuffles;  // The number of shuffles that all lanes have reached.
  uint32_t lane_shuffles;       // The number of shuffles that the current lane has executed.
  uint32_t values[kMaxShuffles][KPATCH_WAVE];
  jmp_buf shuffle_exit;
};

static thread_local Wave wave;

inline uint32_t exchange_value(uint32_t value, uint32_t mask) {
  const uint32_t lane = wave.thread.x % KPATCH_WAVE;
  if (wave.lane_shuffles < wave.completed_shuffles)
    return wave.values[wave.lane_shuffles++][(lane ^ mask) % KPATCH_WAVE];
  wave.values[wave.completed_shuffles][lane] = value;
  _longjmp(wave.shuffle_exit, 1);
}

// Returns true if the lane ran to the end, and false if it stopped at a new shuffle.
inline bool run_lane(Kernel kernel, const WriteParams& params) {
  wave.lane_shuffles = 0;
  if (_setjmp(wave.shuffle_exit)) return false;
  kernel(params);
  return true;
}

// Returns false if only some lanes reach a shuffle, which is undefined behavior on a GPU.
inline bool run_wave(Kernel kernel, const WriteParams& params, uint32_t first_thread) {
  for (wave.completed_shuffles = 0; wave.completed_shuffles < kMaxShuffles;
       ++wave.completed_shuffles) {
    uint32_t finished_lanes = 0;
    for (uint32_t lane = 0; lane < KPATCH_WAVE; ++lane) {
      wave.thread.x = first_thread + lane;
      finished_lanes += run_lane(kernel, params);
    }
    if (finished_lanes) return finished_lanes == KPATCH_WAVE;
  }
  return false;
}

}  // namespace kpatch::emulation

#define blockIdx (::kpatch::emulation::wave.block)
#define threadIdx (::kpatch::emulation::wave.thread)

inline cudaError_t cudaLaunchKernel(const void* function, dim3 grid, dim3 block, void** arguments,
                                    size_t /*shared_bytes*/, cudaStream_t) {
  using namespace kpatch::emulation;
  const auto kernel = reinterpret_cast<Kernel>(const_cast<void*>(function));
  const auto& params = *static_cast<const kpatch::WriteParams*>(arguments[0]);
  for (blockIdx.y = 0; blockIdx.y < grid.y; ++blockIdx.y) {
    for (blockIdx.x = 0; blockIdx.x < grid.x; ++blockIdx.x) {
      for (uint32_t first_thread = 0; first_thread < block.x; first_thread += KPATCH_WAVE) {
        if (!run_wave(kernel, params, first_thread)) return cudaErrorLaunchFailure;
      }
    }
  }
  return cudaSuccess;
}

inline cudaError_t cudaGetLastError() { return cudaSuccess; }
