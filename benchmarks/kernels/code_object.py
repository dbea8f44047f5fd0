"""Read the machine code and the resource usage of the gfx kernels in a built library."""

import re
import shutil
import struct
import subprocess
from dataclasses import dataclass
from pathlib import Path

from .libraries import save_temporary_file

_BUNDLE_MAGIC = b"__CLANG_OFFLOAD_BUNDLE__"
_COMPRESSED_BUNDLE_MAGIC = b"CCOB"
_INSTRUCTION_PATTERN = re.compile(r"\s+(\w+)\s*(.*?)\s*// ([0-9A-F]+): ((?:[0-9A-F]{8} ?)+)")


@dataclass(frozen=True)
class Instruction:
    name: str
    operands: list[str]
    modifiers: dict[str, str]
    size: int


@dataclass(frozen=True)
class Kernel:
    code: dict[int, Instruction]
    """The instructions by address. The first one is the entry point."""
    metadata: dict[str, int]
    descriptor: dict[str, int]
    architecture: str

    @property
    def scratch_bytes(self):
        return self.metadata["private_segment_fixed_size"]

    @property
    def waves_per_simd(self):
        """A CDNA 3 SIMD holds 8 waves at most, in 512 vector and 800 scalar registers."""
        vector_registers = -(-self.metadata["vgpr_count"] // 8) * 8
        scalar_registers = -(-self.metadata["sgpr_count"] // 16) * 16
        return min(8, 512 // vector_registers, 800 // scalar_registers)


def read_kernels(library, architecture="gfx942"):
    """Return the kernels by mangled name. `library` is the content of a library or object file.

    gfx950 needs llvm-objdump 20 or later. Earlier versions abort on its code objects.
    """
    file = save_temporary_file("kernels.co", _extract_code_object(library, architecture))
    notes = _run_llvm_tool("llvm-readelf", "--notes", file).split("  - .agpr_count")[1:]
    listing = _run_llvm_tool(
        "llvm-objdump", "--disassemble-all", "-j", ".text", "-j", ".rodata", file
    )
    parts = re.split(r"^[0-9a-f]+ <(.+)>:$", listing, flags=re.MULTILINE)
    sections = dict(zip(parts[1::2], parts[2::2], strict=True))
    kernels = {}
    for note in notes:
        name = re.search(r"\.symbol: +(\S+)\.kd", note)[1]
        kernels[name] = Kernel(
            dict(
                _parse_instruction(match) for match in _INSTRUCTION_PATTERN.finditer(sections[name])
            ),
            _parse_integer_fields(r"^    \.(\w+): +(\d+)$", note),
            _parse_integer_fields(r"\.amdhsa_(\w+) (\d+)$", sections[f"{name}.kd"]),
            architecture,
        )
    return kernels


def _extract_code_object(data, architecture):
    if _BUNDLE_MAGIC not in data:
        start = data.index(_COMPRESSED_BUNDLE_MAGIC)
        (size,) = struct.unpack_from("<I", data, start + 8)
        bundle = save_temporary_file("bundle", data[start : start + size])
        output = bundle.with_name("code")
        options = ["--unbundle", "--type=o", f"--targets=hipv4-amdgcn-amd-amdhsa--{architecture}"]
        _run_llvm_tool("clang-offload-bundler", *options, f"--input={bundle}", f"--output={output}")
        return output.read_bytes()
    start = data.index(_BUNDLE_MAGIC)
    (count,) = struct.unpack_from("<Q", data, start + len(_BUNDLE_MAGIC))
    position = start + len(_BUNDLE_MAGIC) + 8
    for _ in range(count):
        offset, size, length = struct.unpack_from("<QQQ", data, position)
        position += 24 + length
        if data[position - length : position].decode().endswith(architecture):
            return data[start + offset : start + offset + size]
    raise LookupError(f"the library contains no code for {architecture}")


def _run_llvm_tool(tool, *arguments):
    versioned_paths = sorted(Path("/usr/bin").glob(f"{tool}-[0-9][0-9]"), reverse=True)
    candidates = [f"/opt/rocm/llvm/bin/{tool}", *versioned_paths, tool]
    tool_path = next(filter(None, map(shutil.which, candidates)), None)
    if tool_path is None:
        raise FileNotFoundError(f"{tool} was not found: install LLVM 19 or later")
    return subprocess.run(
        [tool_path, *arguments], check=True, capture_output=True, text=True
    ).stdout


def _parse_integer_fields(pattern, text):
    return {name: int(value) for name, value in re.findall(pattern, text, re.MULTILINE)}


def _parse_instruction(match):
    name, text, address, encoding = match.groups()
    modifiers = dict(re.findall(r" ([a-z]\w+):(\[.*?\]|\w+\(.*?\)|\S+)", text))
    text = re.split(r" [a-z]\w+:", text)[0]
    operands = [operand.strip() for operand in text.split(",") if operand]
    name = re.sub(r"_(e32|e64|sdwa)$", "", name)
    return int(address, 16), Instruction(name, operands, modifiers, 4 * len(encoding.split()))
