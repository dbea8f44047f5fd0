// Registers the kernels as torch ops, and converts their tensor arguments to WriteParams.
//
// For any call that it does not support, an op writes nothing and returns kUnsupported. The caller
// then passes that call to vLLM's kernel.
#include "torch_abi.h"
#include "write_params.h"

namespace kpatch {
namespace {

constexpr bool kOnGpu = KPATCH_GPU;
// HIP stores the number of threads in a grid in 32 bits.
constexpr int64_t kMaxTokens = int64_t{1} << 24;
constexpr int64_t kMaxWidth = int64_t{1} << 20;

Torch torch;

// A tensor argument of an op. The op owns the handle and must release it.
class Tensor {
 public:
  explicit Tensor(uint64_t argument) : handle_(reinterpret_cast<Handle>(argument)) {}
  Tensor(const Tensor&) = delete;
  ~Tensor() { torch.delete_tensor_object(handle_); }

  // Sets the public fields. Returns false if the device type is not the one of this build.
  bool read_metadata() {
    int32_t device_type;
    return !torch.get_device_type(handle_, &device_type) &&
           device_type == (kOnGpu ? torch.device_type_cuda() : torch.device_type_cpu()) &&
           !torch.get_device_index(handle_, &device) && !torch.get_dim(handle_, &dims) &&
           !torch.get_dtype(handle_, &dtype) && !torch.get_sizes(handle_, &size) &&
           !torch.get_strides(handle_, &stride) && !torch.get_data_ptr(handle_, &data);
  }

  bool read_on_same_device(const Tensor& other) {
    return read_metadata() && (!kOnGpu || device == other.device);
  }

  // Returns whether the tensor has `expected_dims` dimensions, and the last one is contiguous.
  bool has_contiguous_rows(int64_t expected_dims) const {
    return dims == expected_dims && (stride[dims - 1] == 1 || size[dims - 1] <= 1 || is_empty());
  }

  bool is_empty() const {
    for (int64_t dim = 0; dim < dims; ++dim) {
      if (size[dim] == 0) return true;
    }
    return false;
  }

  int32_t device, dtype;
  int64_t dims, *size, *stride;
  void* data;

 private:
  Handle handle_;
};

uint32_t get_input_item_size(const WriteParams& params) {
  return params.input == Input::kFloat32 ? 4 : 2;
}

bool set_key_params(WriteParams& params, const Tensor& keys) {
  if (!keys.has_contiguous_rows(2) || keys.size[1] < 1 || keys.size[1] > kMaxWidth) return false;
  if (keys.dtype == torch.dtype_bfloat16()) {
    params.input = Input::kBfloat16;
  } else if (keys.dtype == torch.dtype_float16()) {
    params.input = Input::kFloat16;
  } else if (keys.dtype == torch.dtype_float32()) {
    params.input = Input::kFloat32;
  } else {
    return false;
  }
  params.keys = static_cast<const char*>(keys.data);
  params.key_stride = keys.stride[0] * get_input_item_size(params);
  params.key_width = keys.size[1];
  return true;
}

bool set_slot_params(WriteParams& params, const Tensor& slots) {
  if (!slots.has_contiguous_rows(1) || slots.dtype != torch.dtype_int64()) return false;
  params.slots = static_cast<const int64_t*>(slots.data);
  params.token_count = slots.size[0];
  return slots.size[0] <= kMaxTokens;
}

bool set_cache_params(WriteParams& params, const Tensor& cache, const Tensor& keys) {
  const bool is_copy = params.layout == Layout::kCopy;
  const int32_t fp8 = KPATCH_FNUZ ? torch.dtype_float8_e4m3fnuz() : torch.dtype_float8_e4m3fn();
  if (is_copy ? cache.dtype != keys.dtype
              : cache.dtype != torch.dtype_uint8() && cache.dtype != fp8) {
    return false;
  }
  const int64_t item_size = is_copy ? get_input_item_size(params) : 1;
  if (!cache.has_contiguous_rows(3) || cache.size[1] < 1 || cache.size[1] > INT32_MAX ||
      cache.size[0] > INT32_MAX || cache.size[0] * cache.size[1] > INT32_MAX ||
      cache.size[2] * item_size > INT32_MAX || cache.stride[1] * item_size > INT32_MAX) {
    return false;
  }
  params.cache = static_cast<char*>(cache.data);
  params.capacity = cache.size[0] * cache.size[1];
  params.block_size = make_divider(cache.size[1]);
  params.block_stride = cache.stride[0] * item_size;
  params.row_stride = cache.stride[1] * item_size;
  params.row_bytes = cache.size[2] * item_size;
  return true;
}

bool set_common_params(WriteParams& params, Tensor& keys, Tensor& cache, Tensor& slots) {
  return cache.read_metadata() && keys.read_on_same_device(cache) &&
         slots.read_on_same_device(cache) && set_key_params(params, keys) &&
         set_slot_params(params, slots) && set_cache_params(params, cache, keys);
}

bool set_rope_params(WriteParams& params, Tensor& rope, const Tensor& keys) {
  if (!rope.read_on_same_device(keys) || !rope.has_contiguous_rows(2) || rope.dtype != keys.dtype ||
      rope.size[0] < params.token_count || rope.size[1] > kMaxWidth) {
    return false;
  }
  params.rope_width = rope.size[1];
  if (params.rope_width == 0) return true;
  params.rope = static_cast<const char*>(rope.data);
  params.rope_stride = rope.stride[0] * get_input_item_size(params);
  return true;
}

bool set_scale_params(WriteParams& params, Tensor& scale, const Tensor& cache) {
  if (params.layout != Layout::kFp8) return true;
  if (!scale.read_on_same_device(cache) || scale.dtype != torch.dtype_float32()) return false;
  params.scale = static_cast<const float*>(scale.data);
  return !scale.is_empty();
}

bool is_mla_row(const WriteParams& params) {
  const uint32_t width = params.key_width + params.rope_width;
  if (params.layout == Layout::kCopy)
    return params.row_bytes == width * get_input_item_size(params);
  if (params.layout < Layout::kDsMla) return params.row_bytes == width;
  if (params.key_width != kRank || get_input_item_size(params) != 2) return false;
  if (params.rope_width == kRope) return params.row_bytes == kDsMlaBytes;
  // vLLM supports models without RoPE only in releases that use power-of-two scales.
  return params.rope_width == 0 && params.layout == Layout::kDsMlaPow2 &&
         (params.row_bytes == kDsMlaBytes || params.row_bytes == kDsMlaRopeOffset);
}

bool is_indexer_block(const WriteParams& params) {
  const uint32_t tile_count = params.key_width / kTileSize;
  if (params.layout == Layout::kIndexerMx && tile_count != 1) return false;
  const bool is_contiguous =
      params.row_stride == params.row_bytes || params.block_size.divisor == 1;
  return is_contiguous && params.key_width % kTileSize == 0 &&
         params.row_bytes >= params.key_width + tile_count * sizeof(float);
}

int launch_on_device(const WriteParams& params, int32_t device) {
  if (params.token_count == 0) return kWritten;
  if (!kOnGpu) return launch_write(params, nullptr);
  CUDAGuardOpaque* guard;
  if (torch.create_cuda_guard(device, &guard)) return kTorchFailed;
  void* stream;
  const int status =
      torch.get_current_cuda_stream(device, &stream) ? kTorchFailed : launch_write(params, stream);
  torch.delete_cuda_guard(guard);
  return status;
}

int write_mla(Layout layout, const uint64_t* stack) {
  Tensor keys(stack[0]), rope(stack[1]), cache(stack[2]), slots(stack[3]), scale(stack[4]);
  WriteParams params{};
  params.layout = layout;
  const bool is_supported = set_common_params(params, keys, cache, slots) &&
                            keys.size[0] >= params.token_count &&
                            set_rope_params(params, rope, keys) &&
                            set_scale_params(params, scale, cache) && is_mla_row(params);
  return is_supported ? launch_on_device(params, cache.device) : kUnsupported;
}

int write_indexer(Layout layout, const uint64_t* stack) {
  Tensor keys(stack[0]), cache(stack[1]), slots(stack[2]);
  WriteParams params{};
  params.layout = layout;
  if (!set_common_params(params, keys, cache, slots) || !is_indexer_block(params))
    return kUnsupported;
  // Either the keys or the slots can be padded.
  if (keys.size[0] < params.token_count) params.token_count = keys.size[0];
  params.row_stride = params.key_width;  // A block stores its scales after all its rows.
  return launch_on_device(params, cache.device);
}

template <Layout kLayout>
void call_boxed(uint64_t* stack, uint64_t /*inputs*/, uint64_t /*outputs*/) {
  stack[0] = int64_t{(kLayout < Layout::kIndexer ? write_mla : write_indexer)(kLayout, stack)};
}

struct Op {
  const char* name;
  const char* schema;
  BoxedOp function;
};

#define KPATCH_MLA(name, layout)                                                              \
  {name,                                                                                      \
   name "(Tensor kv_c, Tensor k_pe, Tensor(a!) kv_cache, Tensor slots, Tensor scale) -> int", \
   call_boxed<Layout::layout>}
#define KPATCH_INDEXER(name, layout) \
  {name, name "(Tensor k, Tensor(a!) kv_cache, Tensor slots) -> int", call_boxed<Layout::layout>}

// Each layout has a separate op, because every additional argument costs time in the dispatcher.
// The names match Layout in patches/cache_kernels/cache_ops/formats.py.
constexpr Op kOps[] = {
    KPATCH_MLA("copy", kCopy),
    KPATCH_MLA("fp8", kFp8),
    KPATCH_MLA("fp8_unscaled", kFp8Unscaled),
    KPATCH_MLA("ds_mla", kDsMla),
    KPATCH_MLA("ds_mla_pow2", kDsMlaPow2),
    KPATCH_INDEXER("indexer", kIndexer),
    KPATCH_INDEXER("indexer_pow2", kIndexerPow2),
    KPATCH_INDEXER("indexer_mx", kIndexerMx),
};

}  // namespace
}  // namespace kpatch

// Defines the ops permanently in torch.ops.<op_namespace>. `find_symbol` returns the address of a
// torch function. Returns null on success, or else an error message.
extern "C" __attribute__((visibility("default"))) const char* kpatch_register(
    const char* op_namespace, void* (*find_symbol)(const char* name)) {
  using namespace kpatch;
#define KPATCH_FIND(name, parameters)                                                    \
  torch.name = reinterpret_cast<decltype(torch.name)>(find_symbol("aoti_torch_" #name)); \
  if (!torch.name) return "torch does not export aoti_torch_" #name;
  KPATCH_TORCH_FUNCTIONS(KPATCH_FIND)
  if (kOnGpu) {
    KPATCH_TORCH_GPU_FUNCTIONS(KPATCH_FIND)
  }
#undef KPATCH_FIND

  TorchLibraryOpaque *schemas, *kernels;
  bool failed = torch.library_init_def(op_namespace, "binding.cpp", 0, &schemas) ||
                torch.library_init_impl(op_namespace, "CompositeExplicitAutograd", "binding.cpp", 0,
                                        &kernels);
  for (const Op& op : kOps) {
    failed = failed || torch.library_def(schemas, op.schema) ||
             torch.library_impl(kernels, op.name, op.function);
  }
  return failed ? "torch failed to register the ops" : nullptr;
}
