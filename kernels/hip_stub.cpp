// A stub of the HIP runtime, without a device. It lets `kpatch verify` load a gfx library on a
// machine without ROCm, and lets tests inspect the library's launches. A server never loads it.
#include <stddef.h>
#include <stdint.h>

struct Dim3 {
  uint32_t x, y, z;
};

struct Launch {
  const char* kernel;
  void** arguments;
  void* stream;
  Dim3 grid, block;
};

namespace {

constexpr int kNoDevice = 100;
constexpr size_t kMaxKernels = 256;

struct {
  const void* function;
  const char* name;
} kernels[kMaxKernels];
size_t kernel_count;

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

// An optional callback that receives each launch. hipLaunchKernel returns its result.
int (*kpatch_on_launch)(const Launch*);

void** __hipRegisterFatBinary(void* binary) { return static_cast<void**>(binary); }
void __hipUnregisterFatBinary(void**) {}

void __hipRegisterFunction(void**, const void* function, char*, const char* name, unsigned, void*,
                           void*, void*, void*, int*) {
  if (kernel_count < kMaxKernels) kernels[kernel_count++] = {function, name};
}

int __hipPopCallConfiguration(Dim3*, Dim3*, size_t*, void**) { return kNoDevice; }
int hipGetLastError() { return 0; }

int hipLaunchKernel(const void* function, Dim3 grid, Dim3 block, void** arguments, size_t,
                    void* stream) {
  for (size_t i = 0; kpatch_on_launch && i < kernel_count; ++i) {
    if (kernels[i].function != function) continue;
    const Launch launch{kernels[i].name, arguments, stream, grid, block};
    return kpatch_on_launch(&launch);
  }
  return kNoDevice;
}
}
#pragma GCC visibility pop
