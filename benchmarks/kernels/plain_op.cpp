// The baseline for host time: a plain C++ torch op with the schema of vLLM's op, which reads its
// tensors, selects a kernel and launches it. This file also defines the no-op GPU function that
// both sides call.
#include <ATen/core/Tensor.h>
#include <torch/library.h>

struct Dim3 {
  uint32_t x, y, z;
};

extern "C" {
int hipLaunchKernel(const void*, Dim3, Dim3, void**, size_t, void*);
__attribute__((noinline)) int32_t no_op() { return 0; }
}

namespace {

int32_t (*volatile gpu_function)() = no_op;

void launch_kernel(const void* kernel, uint32_t token_count, void** arguments) {
  gpu_function();  // device guard
  gpu_function();  // current stream
  hipLaunchKernel(kernel, {token_count, 1, 1}, {512, 1, 1}, arguments, 0, nullptr);
  gpu_function();  // end of the guard
}

void concat_and_cache_mla(at::Tensor& kv_c, at::Tensor& k_pe, at::Tensor& cache, at::Tensor& slots,
                          const std::string& format, at::Tensor& scale) {
  TORCH_CHECK(format == "fp8_ds_mla" || cache.size(2) == kv_c.size(1) + k_pe.size(1));
  int64_t sizes[] = {kv_c.stride(0), k_pe.stride(0), cache.stride(0), cache.stride(1),
                     cache.size(1)};
  void* arguments[] = {kv_c.data_ptr(),  k_pe.data_ptr(),  cache.data_ptr(),
                       slots.data_ptr(), scale.data_ptr(), sizes};
  launch_kernel(sizes + (format == "auto") + (kv_c.scalar_type() == at::kHalf), slots.size(0),
                arguments);
}

void indexer_k_quant_and_cache(at::Tensor& k, at::Tensor& cache, at::Tensor& slots, int64_t tile,
                               const std::string& format) {
  TORCH_CHECK(k.device() == cache.device() && k.device() == slots.device());
  int64_t sizes[] = {k.size(1), cache.size(1), cache.stride(0), tile, format == "ue8m0"};
  void* arguments[] = {k.data_ptr(), cache.data_ptr(), slots.data_ptr(), sizes};
  launch_kernel(sizes + (k.scalar_type() == at::kHalf), k.size(0), arguments);
}

}  // namespace

TORCH_LIBRARY(plain_cache_ops, ops) {
  ops.def(
      "concat_and_cache_mla(Tensor kv_c, Tensor k_pe, Tensor! kv_cache, Tensor slot_mapping,"
      " str kv_cache_dtype, Tensor scale) -> ()");
  ops.impl("concat_and_cache_mla", c10::kCPU, &concat_and_cache_mla);
  ops.def(
      "indexer_k_quant_and_cache(Tensor k, Tensor! kv_cache, Tensor slot_mapping,"
      " int quant_block_size, str kv_cache_dtype) -> ()");
  ops.impl("indexer_k_quant_and_cache", c10::kCPU, &indexer_k_quant_and_cache);
}
