"""Run a real gfx942 or gfx950 library without a GPU.

Its binding and launch code run unmodified on a stub of the HIP runtime, with CPU tensors that are
reported as GPU tensors. Its kernels run in the interpreter.
"""

import ctypes
from functools import cache

import torch

from patches.cache_kernels.builder.architectures import find_architecture
from patches.cache_kernels.builder.build import build_hip_stub, build_library
from patches.cache_kernels.cache_ops.formats import FP8_FORMATS
from patches.cache_kernels.cache_ops.library import Library, find_torch_symbol

from . import gfx942_machine
from .code_object import read_kernels
from .libraries import HOST, save_temporary_file

STREAM = 0x57E4


class Launch(ctypes.Structure):
    """The `Launch` struct of kernels/hip_stub.cpp."""

    _fields_ = (
        ("kernel", ctypes.c_char_p),
        ("arguments", ctypes.POINTER(ctypes.c_void_p)),
        ("stream", ctypes.c_void_p),
        ("grid", ctypes.c_uint32 * 3),
        ("block", ctypes.c_uint32 * 3),
    )


_OnLaunch = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(Launch))
_WithDevice = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_int32, ctypes.POINTER(ctypes.c_void_p))
_WithGuard = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p)


@cache
def load_hip_stub():
    """Load the stub runtime, which receives the launches of all gfx libraries loaded later."""
    if torch.version.hip:
        raise SystemExit(
            "This needs a torch without ROCm: the real runtime would get the launches."
        )
    return ctypes.CDLL(
        str(save_temporary_file("hip-stub.so", build_hip_stub(HOST))), mode=ctypes.RTLD_GLOBAL
    )


def set_launch_handler(function):
    handler_pointer = ctypes.c_void_p.in_dll(load_hip_stub(), "kpatch_on_launch")
    handler_pointer.value = ctypes.cast(function, ctypes.c_void_p).value


def create_symbol_finder(replacements):
    """Return a variant of find_torch_symbol that uses the GPU functions in `replacements`.

    It also reports the CPU's device type as the GPU's.
    """

    def find_symbol(name):
        if function := replacements.get(name.removeprefix("aoti_torch_")):
            return ctypes.cast(function, ctypes.c_void_p).value
        return find_torch_symbol(name.replace("device_type_cuda", "device_type_cpu"))

    return find_symbol


class InterpretedGfx942:
    architecture = find_architecture("gfx942")

    def __init__(self, sources=None):
        load_hip_stub()
        data = build_library(self.architecture, HOST, sources)
        self.kernels = read_kernels(data, self.architecture.name)
        self.events = []
        """The calls into torch's GPU functions and the HIP runtime, in order."""
        self.launch_error = 0
        self._callbacks = {
            "create_cuda_guard": _WithDevice(lambda *_: self._record_event("guard")),
            "delete_cuda_guard": _WithGuard(lambda _: self._record_event("unguard")),
            "get_current_cuda_stream": _WithDevice(self._get_stream),
        }
        path = save_temporary_file(f"{self.architecture.name}.so", data)
        fp8 = FP8_FORMATS[self.architecture.fp8]
        self.library = Library(path, fp8, create_symbol_finder(self._callbacks))

    def write_cache(self, layout, operands):
        """Return the launched kernel and its ExecutionCounts, or None if there was no launch."""
        launches = []

        @_OnLaunch
        def record_launch(pointer):
            launch = pointer.contents
            kernel = self.kernels[launch.kernel.decode()]
            arguments = ctypes.string_at(launch.arguments[0], kernel.descriptor["kernarg_size"])
            launches.append((kernel, launch.grid[:2], launch.block[:2], arguments))
            self._record_event(f"launch on {launch.stream:#x}")
            return self.launch_error

        set_launch_handler(record_launch)
        try:
            assert self.library.write_cache(layout, operands), "the call is unsupported"
        finally:
            set_launch_handler(None)
        if not launches:
            return None
        (launch,) = launches
        return launch[0], gfx942_machine.run_kernel(*launch, operands)

    def _record_event(self, event):
        self.events.append(event)
        return 0

    def _get_stream(self, device, result):
        result[0] = STREAM
        return self._record_event("stream")


class InterpretedGfx950(InterpretedGfx942):
    architecture = find_architecture("gfx950")
