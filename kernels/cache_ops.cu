// The KV cache write kernels. This source is compiled by nvcc, by HIP (after hipify) and for the
// host emulation.
//
// One wave (a warp, on NVIDIA) writes one MLA token. For the indexer, each group of 16 lanes writes
// one tile. Lanes load their values before they check the slot, so that the two loads overlap.
#if defined(__CUDACC__) || defined(__HIPCC__)
#include <cuda_runtime.h>
#endif

#include "quantize.h"
#include "write_params.h"

namespace kpatch {

constexpr uint32_t kBlockThreads = 256;
constexpr uint32_t kWaveSize = KPATCH_WAVE;
constexpr uint32_t kWaveValues = kWaveSize * kLaneValues;
// The number of passes that a wave needs for the latent part of a row.
constexpr uint32_t kPassCount = kRank / kWaveValues;
constexpr uint32_t kTileLanes = kTileSize / kLaneValues;

using Chunk = Words<4>;  // The eight 16-bit values of one lane.

__device__ __forceinline__ uint32_t get_wave_token() {
  return blockIdx.x * (kBlockThreads / kWaveSize) + make_wave_uniform(threadIdx.x / kWaveSize);
}

// Returns the offset of this lane's first value within a pass.
__device__ __forceinline__ uint32_t get_lane_offset() {
  return threadIdx.x % kWaveSize * kLaneValues;
}

// Negative slots mark padding. As unsigned numbers they exceed the capacity, like invalid slots.
__device__ __forceinline__ bool is_in_cache(const WriteParams& params, uint64_t slot) {
  return slot < params.capacity;
}

struct CacheLocation {
  char* block;
  uint64_t row;
};

__device__ __forceinline__ CacheLocation locate_slot(const WriteParams& params, uint32_t slot) {
  const Divider& size = params.block_size;
  const uint64_t product = uint64_t{2 * slot} * size.multiplier;
  const uint32_t block = static_cast<uint32_t>(product >> 32) >> size.shift;
  return {params.cache + block * params.block_stride, slot - block * size.divisor};
}

__device__ __forceinline__ char* get_row_address(const WriteParams& params, uint32_t slot) {
  const CacheLocation location = locate_slot(params, slot);
  return location.block + location.row * params.row_stride;
}

// The 16-bit values of one token that one lane processes. Chunks beyond key_width or rope_width are
// not loaded.
struct LaneChunks {
  Chunk keys[kPassCount];
  Chunk rope;
};

template <bool kAligned = true>
__device__ __forceinline__ void load_chunks(const WriteParams& params, uint32_t token,
                                            LaneChunks& chunks) {
  const char* keys = params.keys + token * params.key_stride;
  const char* rope = params.rope + token * params.rope_stride;
  for (uint32_t pass = 0; pass < kPassCount; ++pass) {
    const uint32_t offset = pass * kWaveValues + get_lane_offset();
    if (offset < params.key_width) chunks.keys[pass] = load<Chunk, kAligned>(keys + 2 * offset);
  }
  if (get_lane_offset() < params.rope_width) {
    chunks.rope = load<Chunk, kAligned>(rope + 2 * get_lane_offset());
  }
}

// Stores the keys and then the RoPE values in `row`, converting each chunk with `encode`.
template <class Encode>
__device__ __forceinline__ void store_chunks(const WriteParams& params, char* row,
                                             const LaneChunks& chunks, Encode encode) {
  constexpr uint32_t kBytes = sizeof(encode(chunks.rope)) / kLaneValues;
  for (uint32_t pass = 0; pass < kPassCount; ++pass) {
    const uint32_t offset = pass * kWaveValues + get_lane_offset();
    if (offset < params.key_width) store(row + kBytes * offset, encode(chunks.keys[pass]));
  }
  if (get_lane_offset() < params.rope_width) {
    store(row + kBytes * (params.key_width + get_lane_offset()), encode(chunks.rope));
  }
}

__device__ __forceinline__ float get_static_scale(const WriteParams& params) {
  return params.layout == Layout::kFp8 ? *params.scale : 1.f;
}

__global__ void __launch_bounds__(kBlockThreads) write_mla_copy(const WriteParams params) {
  const uint32_t token = get_wave_token();
  if (token >= params.token_count) return;
  LaneChunks chunks;
  load_chunks(params, token, chunks);
  const uint64_t slot = params.slots[token];
  if (!is_in_cache(params, slot)) return;
  store_chunks(params, get_row_address(params, slot), chunks,
               [](const Chunk& chunk) { return chunk; });
}

template <class InputType>
__global__ void __launch_bounds__(kBlockThreads) write_mla_fp8(const WriteParams params) {
  const uint32_t token = get_wave_token();
  if (token >= params.token_count) return;
  LaneChunks chunks;
  load_chunks(params, token, chunks);
  const uint64_t slot = params.slots[token];
  const float scale = get_static_scale(params);
  if (!is_in_cache(params, slot)) return;
  char* row = get_row_address(params, slot);
  const auto write = [&](auto divide) {
    store_chunks(params, row, chunks,
                 [&](const Chunk& chunk) { return quantize(to_float<InputType>(chunk), divide); });
  };
  if (is_pow2(scale)) {
    write(DivideByPow2(scale));
  } else if (fits_reciprocal_pair(scale)) {
    write(DivideByReciprocalPair(scale));
  } else {
    write(DivideWithRescaling(scale));
  }
}

// Writes one value per lane and iteration. It handles float32 input, and the widths and alignments
// that the two vectorized kernels above do not support.
template <class InputType>
__global__ void __launch_bounds__(kBlockThreads) write_mla_generic(const WriteParams params) {
  using Bits = typename InputType::Bits;
  const uint32_t token = get_wave_token();
  if (token >= params.token_count) return;
  const uint64_t slot = params.slots[token];
  if (!is_in_cache(params, slot)) return;
  char* row = get_row_address(params, slot);
  const DivideBy divide{get_static_scale(params)};
  for (uint32_t offset = threadIdx.x % kWaveSize; offset < params.key_width + params.rope_width;
       offset += kWaveSize) {
    const Bits bits = load<Bits, false>(
        offset < params.key_width ? params.keys + token * params.key_stride + sizeof(Bits) * offset
                                  : params.rope + token * params.rope_stride +
                                        sizeof(Bits) * (offset - params.key_width));
    if (params.layout == Layout::kCopy) {
      store<false>(row + sizeof(Bits) * offset, bits);
    } else {
      const float quotient = saturate(divide(InputType::to_float(bits)));
      store(row + offset, static_cast<uint8_t>(to_fp8x4(quotient, 0.f, 0.f, 0.f)));
    }
  }
}

template <class InputType, bool kAligned>
__global__ void __launch_bounds__(kBlockThreads) write_ds_mla(const WriteParams params) {
  const uint32_t token = get_wave_token();
  if (token >= params.token_count) return;
  LaneChunks chunks{};
  load_chunks<kAligned>(params, token, chunks);
  const uint64_t slot = params.slots[token];
  if (!is_in_cache(params, slot)) return;
  char* row = get_row_address(params, slot);
  for (uint32_t pass = 0; pass < kPassCount; ++pass) {
    const uint32_t offset = pass * kWaveValues + get_lane_offset();
    const Values values = to_float<InputType>(chunks.keys[pass]);
    float scale = reduce_tile_amax(values) / kScaleDivisor;
    if (params.layout == Layout::kDsMlaPow2) {
      scale = round_up_to_pow2(fmaxf(scale, 1e-4f));
      store<kAligned>(row + offset, quantize(values, DivideByPow2(scale)));
    } else {
      scale = fmaxf(scale, 0x1p-126f);
      store<kAligned>(row + offset, quantize(values, DivideBy{scale}));
    }
    if (offset % kTileSize == 0) {
      store<kAligned>(row + kRank + offset / kTileSize * sizeof scale, scale);
    }
  }
  // 528-byte rows have no RoPE part. In a 656-byte row of a model without RoPE, it is set to zero.
  const uint32_t rope_offset = kDsMlaRopeOffset + 2 * get_lane_offset();
  if (rope_offset < params.row_bytes) store<kAligned>(row + rope_offset, chunks.rope);
}

// Writes the indexer's cache, in which each block contains all its FP8 rows and then all their
// scales. blockIdx.y is the tile index.
template <class InputType, bool kAligned>
__global__ void __launch_bounds__(kBlockThreads) write_indexer_tile(const WriteParams params) {
  // Lanes beyond the last token repeat that token, because all lanes must execute the shuffles.
  const uint32_t requested_token =
      blockIdx.x * (kBlockThreads / kTileLanes) + threadIdx.x / kTileLanes;
  const uint32_t token =
      requested_token < params.token_count ? requested_token : params.token_count - 1;
  const uint32_t offset = blockIdx.y * kTileSize + threadIdx.x % kTileLanes * kLaneValues;
  const uint64_t slot = params.slots[token];
  const char* source =
      params.keys + token * params.key_stride + sizeof(typename InputType::Bits) * offset;
  const Values values = to_float<InputType>(load<Packed<InputType>, kAligned>(source));
  float scale = fmaxf(reduce_tile_amax(values), 1e-4f) / kScaleDivisor;
  if (requested_token != token || !is_in_cache(params, slot)) return;

  const CacheLocation location = locate_slot(params, slot);
  const uint64_t position = location.row * params.key_width + offset;
  if (params.layout == Layout::kIndexer) {
    store<kAligned>(location.block + position, quantize(values, DivideBy{scale}));
  } else {
    scale = round_up_to_pow2(scale);
    store<kAligned>(location.block + position, quantize(values, DivideByPow2(scale)));
  }
  if (offset % kTileSize != 0) return;
  const uint32_t bits = __float_as_uint(scale);
  char* scales = location.block + uint64_t{params.block_size.divisor} * params.key_width;
  store<kAligned>(scales + position / kTileSize * sizeof bits,
                  params.layout == Layout::kIndexerMx ? (bits >> 23) * 0x01010101u : bits);
}

static int launch_kernel(void (*kernel)(WriteParams), uint32_t lanes_per_token, uint32_t tile_count,
                         const WriteParams& params, void* stream) {
  const uint32_t tokens_per_block = kBlockThreads / lanes_per_token;
  const dim3 grid((params.token_count + tokens_per_block - 1) / tokens_per_block, tile_count);
  void* arguments[] = {const_cast<WriteParams*>(&params)};
  const cudaError_t error =
      cudaLaunchKernel(reinterpret_cast<const void*>(kernel), grid, dim3(kBlockThreads), arguments,
                       0, static_cast<cudaStream_t>(stream));
  // Clear the error, which would otherwise also fail torch's next launch.
  if (error != cudaSuccess) static_cast<void>(cudaGetLastError());
  return static_cast<int>(error);
}

static uint64_t to_address(const void* pointer) { return reinterpret_cast<uintptr_t>(pointer); }

// Returns whether every input row is aligned to 16 bytes, and every cache row to `cache_alignment`.
static bool is_aligned(const WriteParams& params, uint32_t cache_alignment) {
  const uint64_t input_bits =
      to_address(params.keys) | params.key_stride | to_address(params.rope) | params.rope_stride;
  const uint64_t cache_bits = to_address(params.cache) | params.block_stride | params.row_stride;
  return input_bits % sizeof(Chunk) == 0 && cache_bits % cache_alignment == 0;
}

static bool fits_lane_chunks(const WriteParams& params) {
  return params.key_width <= kRank && params.rope_width <= kWaveValues &&
         (params.key_width | params.rope_width) % kLaneValues == 0;
}

template <class InputType>
static int select_and_launch(const WriteParams& params, void* stream) {
  if (params.layout >= Layout::kIndexer) {
    const auto kernel = is_aligned(params, 8) ? write_indexer_tile<InputType, true>
                                              : write_indexer_tile<InputType, false>;
    return launch_kernel(kernel, kTileLanes, params.key_width / kTileSize, params, stream);
  }
  void (*kernel)(WriteParams) = write_mla_generic<InputType>;
  if constexpr (sizeof(typename InputType::Bits) == 2) {
    if (params.layout >= Layout::kDsMla) {
      kernel =
          is_aligned(params, 16) ? write_ds_mla<InputType, true> : write_ds_mla<InputType, false>;
    } else if (params.layout == Layout::kCopy) {
      if (fits_lane_chunks(params) && is_aligned(params, 16)) kernel = write_mla_copy;
    } else if (fits_lane_chunks(params) && is_aligned(params, 8)) {
      kernel = write_mla_fp8<InputType>;
    }
  }
  return launch_kernel(kernel, kWaveSize, 1, params, stream);
}

int launch_write(const WriteParams& params, void* stream) {
  if (params.input == Input::kBfloat16) return select_and_launch<Bfloat16>(params, stream);
  if (params.input == Input::kFloat16) return select_and_launch<Float16>(params, stream);
  return select_and_launch<Float32>(params, stream);
}

}  // namespace kpatch
