// The parameters of one cache write, which the binding passes to the kernels. This file includes no
// torch or GPU headers.
#pragma once

#include <stdint.h>

namespace kpatch {

// Comparisons depend on this order: the plain MLA layouts, then ds_mla, then the indexer.
enum class Layout : int32_t {
  kCopy,
  kFp8,
  kFp8Unscaled,
  kDsMla,
  kDsMlaPow2,
  kIndexer,
  kIndexerPow2,
  kIndexerMx,
};

enum class Input : int32_t { kBfloat16, kFloat16, kFloat32 };

// The status codes of a write. Positive values are error codes of the GPU runtime.
constexpr int kWritten = 0;
constexpr int kUnsupported = -1;
constexpr int kTorchFailed = -2;

constexpr uint32_t kTileSize = 128;  // The number of values that share a dynamic scale.
constexpr uint32_t kRank = 512;      // The number of latent values in a ds_mla row.
constexpr uint32_t kRope = 64;       // The number of RoPE values in a ds_mla row.
constexpr uint32_t kDsMlaRopeOffset = kRank + kRank / kTileSize * sizeof(float);
constexpr uint32_t kDsMlaBytes = kDsMlaRopeOffset + 2 * kRope;

// Constants that divide any non-negative int32 exactly with one multiplication and one shift
// (Granlund and Montgomery, 1994). GPUs have no integer division instruction.
struct Divider {
  uint32_t multiplier;
  uint32_t shift;
  uint32_t divisor;
};

inline Divider make_divider(uint32_t divisor) {
  uint32_t shift = 0;
  while ((uint64_t{1} << shift) < divisor) ++shift;
  const uint64_t power = uint64_t{1} << (31 + shift);
  return {static_cast<uint32_t>((power + divisor - 1) / divisor), shift, divisor};
}

// Strides are in bytes. Widths are numbers of values.
struct WriteParams {
  const char* keys;  // kv_c, or the indexer's k
  const char* rope;  // k_pe
  const int64_t* slots;
  const float* scale;  // read only for Layout::kFp8
  char* cache;
  uint64_t key_stride;
  uint64_t rope_stride;
  uint64_t block_stride;
  uint32_t capacity;  // The number of slots in the cache, less than 2^31.
  Divider block_size;
  uint32_t row_stride;
  uint32_t row_bytes;
  uint32_t key_width;
  uint32_t rope_width;
  uint32_t token_count;
  Layout layout;
  Input input;
};

// Queues the write on `stream` of the current device, without synchronizing or allocating memory.
int launch_write(const WriteParams& params, void* stream);

}  // namespace kpatch
