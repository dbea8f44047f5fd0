// The part of torch's stable C ABI that the binding uses (torch 2.9 and later).
//
// The functions are resolved at run time in the loaded torch. A build therefore needs no torch
// headers, and one library works with every torch release. A test compares these types with torch's
// header.
#pragma once

#include <stdint.h>

struct AtenTensorOpaque;
struct CUDAGuardOpaque;
class TorchLibraryOpaque;

namespace kpatch {

using Handle = AtenTensorOpaque*;
using BoxedOp = void (*)(uint64_t* stack, uint64_t inputs, uint64_t outputs);

// Each entry is F(name without "aoti_torch_", parameters). Each function returns an int32, which is
// either a constant or a status (0 for success).
#define KPATCH_TORCH_FUNCTIONS(F)                                                               \
  F(device_type_cpu, ())                                                                        \
  F(device_type_cuda, ())                                                                       \
  F(dtype_bfloat16, ())                                                                         \
  F(dtype_float16, ())                                                                          \
  F(dtype_float32, ())                                                                          \
  F(dtype_float8_e4m3fn, ())                                                                    \
  F(dtype_float8_e4m3fnuz, ())                                                                  \
  F(dtype_int64, ())                                                                            \
  F(dtype_uint8, ())                                                                            \
  F(get_data_ptr, (Handle, void**))                                                             \
  F(get_device_index, (Handle, int32_t*))                                                       \
  F(get_device_type, (Handle, int32_t*))                                                        \
  F(get_dim, (Handle, int64_t*))                                                                \
  F(get_dtype, (Handle, int32_t*))                                                              \
  F(get_sizes, (Handle, int64_t**))                                                             \
  F(get_strides, (Handle, int64_t**))                                                           \
  F(delete_tensor_object, (Handle))                                                             \
  F(library_init_def, (const char*, const char*, uint32_t, TorchLibraryOpaque**))               \
  F(library_init_impl, (const char*, const char*, const char*, uint32_t, TorchLibraryOpaque**)) \
  F(library_def, (TorchLibraryOpaque*, const char*))                                            \
  F(library_impl, (TorchLibraryOpaque*, const char*, BoxedOp))

// ROCm builds of torch use the same names.
#define KPATCH_TORCH_GPU_FUNCTIONS(F)                \
  F(create_cuda_guard, (int32_t, CUDAGuardOpaque**)) \
  F(delete_cuda_guard, (CUDAGuardOpaque*))           \
  F(get_current_cuda_stream, (int32_t, void**))

struct Torch {
#define KPATCH_MEMBER(name, parameters) int32_t(*name) parameters;
  KPATCH_TORCH_FUNCTIONS(KPATCH_MEMBER)
  KPATCH_TORCH_GPU_FUNCTIONS(KPATCH_MEMBER)
#undef KPATCH_MEMBER
};

}  // namespace kpatch
