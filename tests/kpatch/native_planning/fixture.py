"""`NativeFixture`: tiny made-up vLLM releases, with their sdists on a loopback package index."""

import hashlib
import io
import tarfile

from kpatch.errors import KpatchError
from tests.kpatch.diffs.helpers import run_git, write_files
from tests.kpatch.helpers import run_cli, run_cli_json
from tests.kpatch.stacks.rebase_fixture import make_git_diff, replace_once

VERSION, NEXT_VERSION = "1.0.0", "1.1.0"
SCALE_PATH, CACHE_PATH, LIMITS_PATH = "csrc/scale.cu", "csrc/cache.cu", "vllm/limits.py"
LIBRARY_PATH = "vllm/_kpatch/native/rebuilt.so"
SCALE_SOURCE = """\
#include "ops.h"

void scale(torch::Tensor& out) {
  int first = 1;
  int second = 2;
  int third = 3;
  int fourth = 4;
  int fifth = 5;
  int sixth = 6;
  int last = 7;
}
"""
SOURCE_FILES = {
    "CMakeLists.txt": f'set(SOURCES "{SCALE_PATH}" "{CACHE_PATH}" "csrc/torch_bindings.cpp")\n',
    "cmake/utils.cmake": "",
    "csrc/ops.h": "void scale(torch::Tensor& out);\nvoid fill(torch::Tensor& out);\n",
    "csrc/torch_bindings.cpp": """\
#include "ops.h"
TORCH_LIBRARY(_C, ops) {
  ops.def("scale(Tensor! out) -> ()");
  ops.impl("scale", torch::kCUDA, &scale);
  ops.def("fill(Tensor! out) -> ()");
  ops.impl("fill", torch::kCUDA, &fill);
}
""",
    SCALE_PATH: SCALE_SOURCE,
    CACHE_PATH: '#include "ops.h"\nvoid fill(torch::Tensor& out) {\n  int value = 0;\n}\n',
}
PYTHON_DIFF = make_git_diff(LIMITS_PATH, "LIMIT = 1\n", "LIMIT = 2\n")


def make_source_diff(old, new, path=SCALE_PATH, source=None):
    source = source or SOURCE_FILES[path]
    return make_git_diff(path, source, replace_once(source, old, new))


NATIVE_DIFF = make_source_diff("first = 1", "first = 10")
SCHEMA_DIFF = make_source_diff("fill(Tensor! out)", "fill(Tensor out)", "csrc/torch_bindings.cpp")


def encode_files(files):
    return {path: text.encode() for path, text in files.items()}


def build_sdist(version, files):
    members = {"PKG-INFO": f"Name: vllm\nVersion: {version}\n", "setup.py": "1 / 0\n", **files}
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        for path, data in encode_files(members).items():
            member = tarfile.TarInfo(f"vllm-{version}/{path}")
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return buffer.getvalue()


class NativeFixture:
    """An install and a patch directory. `build_library` replaces the compiler."""

    def __init__(self, root, index_directory, requested_paths):
        self.root, self.patches = root, root / "fixes"
        self.patches.mkdir()
        self.requested_paths = requested_paths
        self.builds = []
        self._project_directory = index_directory / "vllm"
        self.site = self.create_install("site", VERSION)
        self.publish_sdist(VERSION)

    def create_install(self, name, version):
        wrappers = (
            "from vllm.platforms import current_platform\n\ncurrent_platform.import_kernels()\n"
        )
        files = {
            "vllm/__init__.py": "",
            "vllm/_version.py": f"__version__ = '{version}'\n",
            "vllm/_custom_ops.py": wrappers,
            LIMITS_PATH: "LIMIT = 1\n",
        }
        write_files(self.root / name, encode_files(files))
        return self.root / name

    def publish_sdist(self, version, changed_files=None):
        data = build_sdist(version, {**SOURCE_FILES, **(changed_files or {})})
        write_files(self._project_directory, {f"vllm-{version}.tar.gz": data})
        links = (
            f'<a href="{path.name}#sha256={hashlib.sha256(path.read_bytes()).hexdigest()}">x</a>'
            for path in self._project_directory.glob("*.tar.gz")
        )
        (self._project_directory / "index.html").write_text("<!DOCTYPE html>" + "".join(links))
        return self._project_directory / f"vllm-{version}.tar.gz"

    def create_checkout(self, tag=None):
        """Return a git checkout of the sources, and its commit."""
        checkout = self.root / "checkout"
        write_files(checkout, encode_files(SOURCE_FILES))
        for arguments in (["init"], ["add", "."], ["commit", "-m", "Sources"]):
            run_git(checkout, *arguments)
        if tag:
            run_git(checkout, "tag", tag)
        return checkout, run_git(checkout, "rev-parse", "HEAD").decode().strip()

    def build_library(self, source_directory, changes, host, path_groups):
        assert set().union(*path_groups) == changes.keys()
        assert (source_directory / "csrc/ops.h").read_text() == SOURCE_FILES["csrc/ops.h"]
        self.builds.append((host.architectures.names, dict(changes)))
        if any(b"#error" in content for content in changes.values()):
            raise KpatchError("nvcc failed.")
        return repr(self.builds[-1]).encode()

    def save_diff(self, name, text):
        (self.patches / f"{name}.patch").write_text(text)

    @property
    def options(self):
        return ["--path", self.site, "--patches", self.patches, "--no-builtin"]

    def run_command(self, command, *arguments, expect=0):
        return run_cli(command, *self.options, *arguments, expect=expect)

    def apply_patches(self, *arguments, expect=0):
        return self.run_command("apply", "--arch", "sm_90", *arguments, expect=expect)

    def get_results(self, *arguments, expect=0):
        report = run_cli_json("status", *self.options, *arguments, expect=expect)
        return {patch["id"]: patch for patch in report["patches"]}

    def get_states(self, *arguments, expect=0):
        results = self.get_results(*arguments, expect=expect)
        return {patch_id: result["status"] for patch_id, result in results.items()}

    def read_file(self, path):
        return (self.site / path).read_text()
