"""Build a base image from this machine's shell, compilers and Python, with a real vLLM.

It replaces vllm/vllm-openai-rocm in the tests, so no image is pulled. Copying gigabytes into a
layer takes minutes, so large files and vLLM's large dependencies are mounted read-only in every
container instead.
"""

import fnmatch
import json
import os
import shutil
from pathlib import Path

from tests.deploy.helpers import find_executable, run_buildah, run_command
from tests.support import OFFLINE

PACKAGES = ("dash", "coreutils", "g++", "libclang-common-19-dev")
PROGRAMS = ("sh", "c++", "clang++-19", "ld.lld-19", "clang-offload-bundler-19", "llvm-objcopy-19")
EXCLUDED_PATTERNS = (
    "/usr/share/*",
    "*/python3.*/test",
    "*.opt-?.pyc",
    "*/vllm/third_party/*/include",
)
MAX_COPY_SIZE_MB = 1


def is_excluded(path):
    return any(fnmatch.fnmatch(str(path), pattern) for pattern in EXCLUDED_PATTERNS)


class ImageFilesystem:
    """Copies files from this machine to the same paths under `root`."""

    def __init__(self, root):
        self.root = root
        self.mounts = []

    def get_image_path(self, path):
        return self.root / Path(path).relative_to("/")

    def add_file(self, path):
        path = Path(path).parent.resolve() / Path(path).name
        target = self.get_image_path(path)
        if os.path.lexists(target) or not path.exists() or is_excluded(path):
            return
        target.parent.mkdir(parents=True, exist_ok=True)
        if path.is_symlink():
            target.symlink_to(path.readlink())
            self.add_file(path.parent / path.readlink())
        elif path.is_file() and path.stat().st_size > MAX_COPY_SIZE_MB * 2**20:
            target.touch()
            self.mounts.append(path)
        elif path.is_file():
            shutil.copy2(path, target)

    def add_directory(self, source_directory, excluded=()):
        for directory, subdirectories, file_names in os.walk(source_directory):
            paths = (Path(directory, name) for name in subdirectories)
            subdirectories[:] = [
                path.name for path in paths if path not in excluded and not is_excluded(path)
            ]
            for name in file_names:
                self.add_file(Path(directory, name))

    def add_programs(self, *programs):
        """Add `programs` and the shared libraries that they load."""
        lines = run_command("ldd", *programs, check=False).stdout.splitlines()
        for path in (*programs, *(line.split()[2] for line in lines if " => /" in line)):
            self.add_file(path)


def add_system(filesystem):
    for name in ("/bin", "/lib", "/lib64"):
        filesystem.add_file(name)
    relations = ("recommends", "suggests", "conflicts", "breaks", "replaces", "enhances")
    options = ["--recurse", "--installed", *(f"--no-{relation}" for relation in relations)]
    dependency_lines = run_command("apt-cache", "depends", *options, *PACKAGES).stdout.splitlines()
    packages = [line for line in dependency_lines if line[0].isalnum()]
    for name in run_command("dpkg", "--listfiles", *packages, check=False).stdout.splitlines():
        if name.startswith("/"):
            filesystem.add_file(name)
    filesystem.add_programs(*map(find_executable, PROGRAMS))
    for directory in ("/etc", "/root", "/tmp", "/usr/local/bin"):
        filesystem.get_image_path(directory).mkdir(parents=True, exist_ok=True)
    filesystem.get_image_path("/etc/passwd").write_text("root:x:0:0::/root:/bin/sh\n")


def add_python(filesystem, python):
    script = "import sysconfig as s; print(s.get_path('stdlib'), s.get_path('platlib'), sep='\\n')"
    stdlib, packages = map(Path, run_command(python, "-c", script).stdout.splitlines())
    if not (packages / "vllm/entrypoints/cli/__pycache__").exists():
        # Compile the bytecode now. A container cannot write it to a read-only mount.
        run_command(python, "-I", "-c", "import vllm.entrypoints.cli.serve", env=OFFLINE)
    dependencies = [path for path in packages.iterdir() if path.is_dir() and path.name != "vllm"]
    sizes = (
        line.split("\t") for line in run_command("du", "-slm", *dependencies).stdout.splitlines()
    )
    large_packages = [Path(path) for size, path in sizes if int(size) > MAX_COPY_SIZE_MB]
    filesystem.add_directory(stdlib, excluded=[stdlib / "site-packages"])
    filesystem.add_directory(python.parents[1], excluded=large_packages)
    filesystem.add_programs(python, *stdlib.glob("lib-dynload/*.so"))
    for directory in large_packages:
        filesystem.get_image_path(directory).mkdir()
    filesystem.mounts += large_packages


def build_base_image(env, python, name):
    """Commit the image `name`, whose `python3` is `python`. Return `env` with its mounts."""
    container = run_buildah(env, "from", "scratch")
    filesystem = ImageFilesystem(Path(run_buildah(env, "mount", container)))
    add_system(filesystem)
    add_python(filesystem, python)
    variables = {
        "PATH": f"{python.parent}:/usr/local/bin:/usr/bin:/bin",
        # The Dockerfile must override this list with a single architecture.
        "PYTORCH_ROCM_ARCH": "gfx90a;gfx942;gfx950",
        **OFFLINE,
    }
    run_buildah(
        env, "config", *(f"--env={key}={value}" for key, value in variables.items()), container
    )
    run_buildah(env, "commit", "--rm", "--disable-compression", container, name)
    config_path = Path(env["CONTAINERS_STORAGE_CONF"]).with_name("containers.conf")
    volumes = json.dumps([f"{path}:{path}:ro" for path in filesystem.mounts])
    config_path.write_text(f"[containers]\nvolumes = {volumes}\n")
    return env | {"CONTAINERS_CONF": str(config_path)}
