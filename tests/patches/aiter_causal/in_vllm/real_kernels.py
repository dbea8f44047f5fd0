"""Run AITER's real Triton kernels on the CPU with Triton's interpreter, which has no bfloat16.

Set TRITON_INTERPRET=1 before anything imports Triton.
"""

import contextlib
import importlib
import os
from types import SimpleNamespace

import fake_aiter
import torch
import triton
import triton.runtime.interpreter
from triton.backends.compiler import GPUTarget

# An MI300X has 304 compute units, which would only split a long context into more segments.
COMPUTE_UNITS = 8
TUNING_MODULE = "aiter.ops.triton.utils.unified_attention_utils"


def install_aiter(directory):
    """Make the AITER source in `directory` importable.

    The prefill kernel is not written in Triton, so the fake one is still used.
    """
    os.environ["FLASH_ATTENTION_TRITON_AMD_AUTOTUNE"] = "0"
    gfx942 = GPUTarget("hip", "gfx942", 64)
    driver = SimpleNamespace(get_current_target=lambda: gfx942, get_benchmarker=lambda: None)
    triton.runtime.driver.set_active(driver)
    torch.cuda.current_device = lambda: 0
    properties = SimpleNamespace(multi_processor_count=COMPUTE_UNITS, gcnArchName="gfx942")
    torch.cuda.get_device_properties = lambda *_: properties
    # The interpreter drops the jitted methods of an aggregate, so use a plain class.
    triton.language.core._aggregate = convert_to_plain_class
    fake_aiter.register_aiter_modules(
        {
            "aiter": {
                "__path__": [f"{directory}/aiter"],
                "flash_attn_varlen_func": fake_aiter.flash_attn_varlen_func,
            },
            "aiter.jit.utils.torch_guard": {"torch_compile_guard": lambda **_: lambda f: f},
            "aiter.jit.utils.build_targets": {"aot_replay_arch": lambda: None},
            "aiter.ops.triton.comms": {"IRIS_COMM_AVAILABLE": False},
            "aiter.ops.triton.quant": {},
            "aiter.ops.triton.utils.device_info": {
                "get_num_sms": lambda: COMPUTE_UNITS,
                "get_num_xcds": lambda: 8,
            },
        }
    )
    importlib.import_module("aiter.ops.triton.attention.mha_v3")
    with contextlib.suppress(ModuleNotFoundError):
        use_bfloat16_tuning(importlib.import_module(TUNING_MODULE))


def use_bfloat16_tuning(tuning):
    """Select the tuning of bfloat16 for float32, for which newer AITER releases have none."""
    get_dtype_str = tuning.get_dtype_str
    tuning.get_dtype_str = lambda dtype: "bf16" if dtype == torch.float32 else get_dtype_str(dtype)


def convert_to_plain_class(cls):
    """Turn each jitted method of `cls` into a function, so that Python binds it to an instance."""
    for name, member in list(vars(cls).items()):
        if isinstance(member, triton.runtime.interpreter.InterpretedFunction):
            setattr(cls, name, member.rewrite())
        elif name == "__init__" and hasattr(member, "fn"):
            setattr(cls, name, member.fn)
    cls.__setattr__ = set_field
    return cls


def set_field(instance, name, value):
    """Store `constexpr(None)` as None, because Triton's compiler unwraps it for `is None`."""
    is_none = isinstance(value, triton.language.constexpr) and value.value is None
    object.__setattr__(instance, name, None if is_none else value)
