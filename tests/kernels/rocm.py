"""A substitute for a ROCm installation, with which vLLM's sources compile for AMD GPUs."""

import subprocess
import tempfile
from pathlib import Path

from kpatch.native.toolchain import find_package_directories
from kpatch.paths import get_cache_directory
from tests.support import get_vllm_python, replace_file

_KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"
_HEADER_PACKAGES = [
    "libamdhip64-dev",
    "libhipblas-dev",
    "libhipblas-common-dev",
    "libhipcub-dev",
    "librocprim-dev",
    "librocthrust-dev",
]
# Debian's build of the device libraries is bitcode that clang 19 cannot read.
_DEVICE_LIBRARIES = "rocm-device-libs=6.4.3"


def fetch_rocm():
    """Return a ROCM_PATH with Debian sid's headers and conda-forge's device libraries."""
    destination = get_cache_directory() / "rocm"
    if destination.exists():
        return destination
    destination.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=destination.parent) as temporary_path:
        directory = Path(temporary_path)
        (directory / "lists/partial").mkdir(parents=True)
        source = f"deb [signed-by={_KEYRING}] http://deb.debian.org/debian sid main\n"
        (directory / "sid.list").write_text(source)
        settings = [f"Etc::SourceList={directory}/sid.list", "Etc::SourceParts=/dev/null"]
        settings += [f"State::Lists={directory}/lists", f"Cache={directory}"]
        apt_get = ["apt-get", "-qq", *(f"-oDir::{setting}" for setting in settings)]
        subprocess.run([*apt_get, "update"], check=True)
        subprocess.run([*apt_get, "download", *_HEADER_PACKAGES], cwd=directory, check=True)
        for package in directory.glob("*.deb"):
            subprocess.run(["dpkg", "--extract", package, directory], check=True)
        command = ["micromamba", "create", "--quiet", "--yes", "--no-deps", "--override-channels"]
        command += ["--prefix", directory / "conda", "--channel", "conda-forge", _DEVICE_LIBRARIES]
        subprocess.run(command, check=True)
        (directory / "conda/lib/amdgcn").rename(directory / "usr/amdgcn")
        if not destination.exists():
            (directory / "usr").rename(destination)
    return destination


def create_rocm_python(directory, hip_version="6.4.3", release="0.36.0"):
    """Return an interpreter whose torch is that of `release`, but reports `hip_version`."""
    python = get_vllm_python(release)
    torch_directory = Path(find_package_directories(python)["torch"])
    subprocess.run([python, "-m", "venv", "--without-pip", directory], check=True)
    (site_packages,) = directory.glob("lib/*/site-packages")
    (site_packages / "release.pth").write_text(f"{torch_directory.parent}\n")
    copy = site_packages / "torch"
    subprocess.run(["cp", "--recursive", "--symbolic-link", torch_directory, copy], check=True)
    version_text = (copy / "version.py").read_text()
    replace_file(copy / "version.py", f"{version_text}\ncuda = None\nhip = {hip_version!r}\n")
    # ROCm's torch has hipified headers. This is the only difference that vLLM's stable ABI sees.
    for header in copy.glob("include/torch/csrc/**/c/shim.h"):
        replace_file(header, header.read_text().replace("USE_CUDA", "USE_ROCM"))
    return directory / "bin/python"
