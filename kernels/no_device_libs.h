// The two functions that implement threadIdx and blockIdx, for clang without ROCm's device
// libraries.
#pragma once

#include <stddef.h>

#define KPATCH_DEVICE_FUNCTION extern "C" __attribute__((device, const, always_inline)) inline

KPATCH_DEVICE_FUNCTION size_t __ockl_get_local_id(unsigned axis) {
  return axis == 0   ? __builtin_amdgcn_workitem_id_x()
         : axis == 1 ? __builtin_amdgcn_workitem_id_y()
                     : __builtin_amdgcn_workitem_id_z();
}

KPATCH_DEVICE_FUNCTION size_t __ockl_get_group_id(unsigned axis) {
  return axis == 0   ? __builtin_amdgcn_workgroup_id_x()
         : axis == 1 ? __builtin_amdgcn_workgroup_id_y()
                     : __builtin_amdgcn_workgroup_id_z();
}
