"""Tests for the loader's failures, with a mock of torch. test_real_wheel.py uses the real one."""

import importlib
import runpy
import shutil
import sys
from types import SimpleNamespace
from unittest import mock

import pytest

from kpatch.native.installation import LIBRARY_PATH, LOADER_PATH, LOADER_SOURCE
from kpatch.native.target import loader

pytestmark = pytest.mark.quick
MANIFEST = {
    "architectures": ["sm_90"],
    "modules": ["json"],
    "ops": [["_C::alone", "CUDA"]],
    "torch": "2.14.0",
}


@pytest.fixture
def torch(monkeypatch):
    module = mock.Mock(__version__="2.14.0+cu130", version=SimpleNamespace(hip=None))
    module.cuda.device_count.return_value = 1
    monkeypatch.setitem(sys.modules, "torch", module)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    return module


def install_loader(directory, **manifest):
    """Install the loader with a library that is not an ELF file, and return `load_library`."""
    (directory / LOADER_PATH).parent.mkdir(parents=True)
    shutil.copy(LOADER_SOURCE, directory / LOADER_PATH)
    (directory / LIBRARY_PATH).write_bytes(loader.append_manifest(b"text", MANIFEST | manifest))
    return runpy.run_path(str(directory / LOADER_PATH))["load_library"]


@pytest.mark.parametrize(
    ("manifest", "message"),
    [
        ({}, "invalid ELF header"),
        ({"torch": "2.13.0"}, "built for torch 2.13.0, not 2.14.0"),
        ({"modules": ["json", "absent_module"]}, "absent_module cannot be imported"),
    ],
)
def test_raises_if_library_cannot_load(torch, tmp_path, manifest, message):
    with pytest.raises(RuntimeError, match=f"{message}.*kpatch apply"):
        install_loader(tmp_path, **manifest)()


def test_raises_for_unknown_op(torch, tmp_path):
    torch._C._dispatch_find_schema_or_throw.side_effect = RuntimeError
    with pytest.raises(RuntimeError, match="has no op _C::alone"):
        install_loader(tmp_path)()


def test_raises_for_corrupt_or_missing_library(torch, tmp_path):
    load_library = install_loader(tmp_path)
    path = tmp_path / LIBRARY_PATH
    path.write_bytes(b"T" + path.read_bytes()[1:])
    with pytest.raises(RuntimeError, match="is corrupt"):
        load_library()
    path.unlink()
    with pytest.raises(RuntimeError, match="Cannot read the rebuilt kernels"):
        load_library()


def test_original_library_stays_unavailable(torch, tmp_path, monkeypatch):
    assert "No module named 'late_module'" in install_loader(tmp_path, modules=["late_module"])()
    (tmp_path / "late_module.py").touch()
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    with pytest.raises(ImportError, match="late_module cannot be imported"):
        importlib.import_module("late_module")


@pytest.mark.parametrize(
    ("architecture", "gpu", "is_accepted"),
    [
        ("sm_90", (9, 0), True),
        ("sm_90a", (9, 0), True),
        ("sm_100f", (10, 3), True),
        ("sm_100", (10, 3), False),
        ("sm_100f", (12, 0), False),
        ("sm_90", (8, 0), False),
        ("gfx942", "gfx942:sramecc+:xnack-", True),
        ("gfx942", "gfx950", False),
    ],
)
def test_checks_gpu_when_cuda_initializes(torch, tmp_path, architecture, gpu, is_accepted):
    properties = torch.cuda.get_device_properties.return_value
    if isinstance(gpu, str):
        torch.version.hip, properties.gcnArchName = "7.0", gpu
    else:
        properties.major, properties.minor = gpu
    with mock.patch("ctypes.CDLL"):
        assert install_loader(tmp_path, architectures=[architecture])() is None
    torch.cuda.get_device_properties.assert_not_called()
    (check_devices,) = torch.cuda._lazy_call.call_args.args
    if is_accepted:
        check_devices()
    else:
        with pytest.raises(RuntimeError, match=f"for {architecture}, but GPU 0 .*--arch"):
            check_devices()
