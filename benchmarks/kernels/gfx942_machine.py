"""Interpret the machine code of a gfx942 or gfx950 kernel on CPU tensors, one wave at a time.

The interpreter counts the executed instructions and writes the kernel's output. It models only the
instruction set, not timing. An unknown instruction raises an exception.
"""

import ctypes
import itertools
import json
import operator
import re
import struct
from collections import Counter
from dataclasses import dataclass, field
from functools import cache

import numpy as np

from .gfx942_operations import (
    CARRY_OPERATIONS,
    COMPARISONS,
    FP8_CONVERSIONS,
    LANE_IDS,
    VECTOR_OPERATIONS,
    WORD_MASK,
    apply_truth_table,
    compare_lanes,
)

_VCC, _EXEC = 106, 126
_ACCESS_SIZES = {
    "byte": 1,
    "short": 2,
    "ushort": 2,
    "dword": 4,
    "dwordx2": 8,
    "dwordx4": 16,
    "dwordx8": 32,
}
_SUBWORD_FIELDS = {"DWORD": (0, WORD_MASK), "WORD_0": (0, 0xFFFF), "WORD_1": (16, 0xFFFF)}
_SUBWORD_FIELDS |= {f"BYTE_{index}": (8 * index, 0xFF) for index in range(4)}
_BITWISE_OPERATIONS = {
    "and": operator.and_,
    "andn2": lambda a, b: a & ~b,
    "or": operator.or_,
    "xor": operator.xor,
    "lshl": lambda a, shift: a << (shift & 63),
    "lshr": lambda a, shift: a >> (shift & 31),
    "ashr": lambda a, shift: (a ^ 1 << 31) - (1 << 31) >> (shift & 31),
    "bfe": lambda a, spec: a >> (spec & 31) & (1 << (spec >> 16 & 0x7F)) - 1,
}


@dataclass
class ExecutionCounts:
    waves: int = 0
    instructions: Counter = field(default_factory=Counter)


class Memory:
    """The storages of `tensors` and the kernel arguments. Other addresses raise IndexError."""

    def __init__(self, tensors, arguments):
        self.arguments = ctypes.create_string_buffer(arguments, len(arguments))
        storages = [tensor.untyped_storage() for tensor in tensors]
        spans = [(storage.data_ptr(), storage.nbytes()) for storage in storages]
        spans.append((ctypes.addressof(self.arguments), len(arguments)))
        self._regions = [
            (start, np.frombuffer((ctypes.c_char * size).from_address(start), np.uint8))
            for start, size in spans
        ]

    def resolve_addresses(self, addresses, size):
        """Return the array that contains `addresses`, and the indices of `size` bytes at each."""
        for start, data in self._regions:
            if start <= int(addresses.min()) and int(addresses.max()) + size <= start + len(data):
                return data, (addresses - start).astype(np.int64)[:, None] + np.arange(size)
        raise IndexError("the kernel accessed an address outside its tensors")


def run_kernel(kernel, grid, block, arguments, tensors):
    """Execute one launch and return its ExecutionCounts. `grid` and `block` are (x, y) pairs."""
    arguments = arguments.ljust(-(-len(arguments) // 8) * 8, b"\0")
    hidden_arguments = struct.pack("<3I3H", *grid, 1, *block, 1)
    memory = Memory(
        tensors, (arguments + hidden_arguments).ljust(kernel.descriptor["kernarg_size"], b"\0")
    )
    user_sgprs = [
        name
        for name, is_enabled in kernel.descriptor.items()
        if is_enabled and name.startswith("user_sgpr")
    ]
    assert user_sgprs == ["user_sgpr_kernarg_segment_ptr"], f"unsupported: {user_sgprs}"
    counts = ExecutionCounts()
    thread_count = block[0] * block[1]
    first_threads = range(0, thread_count, 64)
    for y, x, first_thread in itertools.product(range(grid[1]), range(grid[0]), first_threads):
        wave = Wave(memory, kernel.architecture)
        wave.write_operand("s[0:1]", ctypes.addressof(memory.arguments))
        wave.sgprs[2:4] = x, y
        wave.write_operand("exec", (1 << min(64, thread_count - first_thread)) - 1)
        thread_y, thread_x = divmod(first_thread + LANE_IDS, block[0])
        wave.vgprs[0] = thread_x | thread_y << 10
        with np.errstate(all="ignore"):
            wave.execute_code(kernel.code, counts.instructions)
        counts.waves += 1
    return counts


@cache
def _parse_register(text):
    """Return the register file, the first index and the register count, or None for a constant."""
    if text in ("vcc", "exec"):
        return "s", _VCC if text == "vcc" else _EXEC, 2
    match = re.fullmatch(r"([sv])\[?(\d+)(?::(\d+)\])?", text)
    return match and (match[1], int(match[2]), int(match[3] or match[2]) - int(match[2]) + 1)


def _to_mask(flags):
    return int((flags.astype(np.uint64) << LANE_IDS).sum())


class Wave:
    """The registers of one wave, and the execution of instructions on them."""

    def __init__(self, memory, architecture):
        self.memory = memory
        self.to_fp8 = FP8_CONVERSIONS[architecture]
        self.sgprs = [0xDEADBEEF] * 128
        self.vgprs = np.full((128, 64), 0xDEADBEEF, np.uint64)
        self.scc = False

    def execute_code(self, code, instruction_counts):
        handlers = {
            "s": self._execute_scalar,
            "v": self._execute_vector,
            "ds": self._execute_shuffle,
            "global": self._execute_memory_access,
        }
        address = next(iter(code))
        while True:
            instruction = code[address]
            address += instruction.size
            instruction_counts[instruction.name] += 1
            unit, _, name = instruction.name.partition("_")
            if name == "endpgm":
                return
            if "branch" in name:
                offset = (int(instruction.operands[0]) ^ 0x8000) - 0x8000
                address += 4 * offset * self._is_branch_taken(name)
            elif name not in ("nop", "waitcnt"):
                handlers[unit](name, instruction.operands, instruction.modifiers)

    @property
    def active(self):
        return self.get_lane_flags("exec") != 0

    def get_lane_flags(self, text):
        return self.read_operand(text) >> LANE_IDS & 1

    def read_operand(self, text, bits=32):
        """Return a scalar operand as an int, or a vector register as an array."""
        if register := _parse_register(text):
            register_file, first_index, count = register
            registers = self.sgprs if register_file == "s" else self.vgprs
            words = registers[first_index : first_index + count]
            return sum(word << 32 * index for index, word in enumerate(words))
        if "." in text:
            return struct.unpack("<I", struct.pack("<f", float(text)))[0]
        return int(text, 0) % (1 << bits)

    def read_lanes(self, text, bits=32):
        """Return an operand's value in each lane, with its negation or absolute-value modifier."""
        if text[0] == "-" and not text[1].isdigit():
            return self.read_lanes(text[1:]) ^ 1 << 31
        if text[0] == "|":
            return self.read_lanes(text.strip("|")) & WORD_MASK >> 1
        return np.zeros(64, np.uint64) + self.read_operand(text, bits)

    def write_operand(self, text, value):
        register_file, first_index, count = _parse_register(text)
        for index in range(count):
            word = value >> 32 * index & WORD_MASK
            if register_file == "s":
                self.sgprs[first_index + index] = int(word)
            else:
                np.copyto(self.vgprs[first_index + index], word, where=self.active)

    def _is_branch_taken(self, name):
        if name == "branch":
            return True
        source, condition = re.fullmatch(r"cbranch_(scc|vcc|exec)(\w+)", name).groups()
        value = self.scc if source == "scc" else self.read_operand(source)
        return bool(value) == (condition in ("1", "nz"))

    def _execute_scalar(self, name, operands, modifiers):
        bits = 64 if name.endswith("64") else 32
        operation = name.rpartition("_")[0]
        values = [self.read_operand(operand, bits) for operand in operands]
        target, sources = operands[0], values[1:]
        if operation == "load":
            address = np.array([sum(sources)], np.uint64)
            data, index = self.memory.resolve_addresses(
                address, _ACCESS_SIZES[name.removeprefix("load_")]
            )
            self.write_operand(target, int.from_bytes(data[index].tobytes(), "little"))
        elif operation.startswith("cmp_"):
            assert name[-3] == "u", name
            self.scc = COMPARISONS[operation[4:]](*values)
        elif operation.startswith("bitcmp"):
            self.scc = (values[0] >> values[1] & 1) == int(operation[-1])
        elif operation.endswith("_saveexec"):
            previous_exec = self.read_operand("exec")
            self.write_operand(
                "exec",
                _BITWISE_OPERATIONS[operation.removesuffix("_saveexec")](sources[0], previous_exec),
            )
            self.write_operand(target, previous_exec)
            self.scc = self.read_operand("exec") != 0
        elif operation in _BITWISE_OPERATIONS:
            self.write_operand(target, _BITWISE_OPERATIONS[operation](*sources))
            self.scc = self.read_operand(target) != 0
        else:
            self.write_operand(target, self._compute_scalar(operation, *sources))

    def _compute_scalar(self, operation, a, b=0):
        results_without_carry = {
            "mov": a,
            "movk": (a ^ 0x8000) - 0x8000,
            "mul": a * b,
            "mul_hi": a * b >> 32,
            "cselect": a if self.scc else b,
        }
        if operation in results_without_carry:
            return results_without_carry[operation]
        results_with_carry = {"add": a + b, "addc": a + b + self.scc, "lshl2_add": 4 * a + b}
        results_with_carry |= {"sub": a - b, "subb": a - b - self.scc}
        self.scc = not 0 <= results_with_carry[operation] <= WORD_MASK
        return results_with_carry[operation]

    def _execute_vector(self, name, operands, modifiers):
        target, *source_operands = operands
        if name == "cndmask_b32":
            self.write_operand(
                target,
                np.where(
                    self.get_lane_flags(source_operands[2]),
                    self.read_lanes(source_operands[1]),
                    self.read_lanes(source_operands[0]),
                ),
            )
        elif name == "readfirstlane_b32":
            self.write_operand(target, self.read_lanes(source_operands[0])[self.active.argmax()])
        elif name == "mad_u64_u32":
            self.write_operand(
                target,
                self.read_lanes(source_operands[1]) * self.read_lanes(source_operands[2])
                + self.read_lanes(source_operands[3], 64),
            )
        elif name in CARRY_OPERATIONS:
            read_last = (
                self.get_lane_flags
                if len(source_operands) == 4 and "_co_" in name
                else self.read_lanes
            )
            result = CARRY_OPERATIONS[name](
                *map(self.read_lanes, source_operands[1:-1]), read_last(source_operands[-1])
            )
            self.write_operand(target, result)
            self.write_operand(source_operands[0], _to_mask((result > WORD_MASK) & self.active))
        elif name in ("pk_mul_f32", "pk_fma_f32"):
            self._execute_packed(name.removeprefix("pk_"), target, source_operands, modifiers)
        else:
            self._execute_vector_operation(name, target, source_operands, modifiers)

    def _execute_packed(self, name, target, source_operands, modifiers):
        """Apply `name` to two floats. `op_sel` and `op_sel_hi` select each source's word."""
        assert modifiers.keys() <= {"op_sel", "op_sel_hi"}, modifiers
        sources = [self.read_lanes(text) for text in source_operands]
        words = []
        for key, default in (("op_sel", "[0,0,0]"), ("op_sel_hi", "[1,1,1]")):
            selections = zip(sources, json.loads(modifiers.get(key, default)), strict=False)
            operands = (source >> 32 * index & WORD_MASK for source, index in selections)
            words.append(VECTOR_OPERATIONS[name](*operands))
        self.write_operand(target, words[0] | words[1] << 32)

    def _execute_vector_operation(self, name, target, source_operands, modifiers):
        sources = []
        for index, text in enumerate(source_operands):
            value = self.read_lanes(text, 64 if name.endswith("64") else 32)
            if part := modifiers.get(f"src{index}_sel"):
                value = value >> _SUBWORD_FIELDS[part][0] & _SUBWORD_FIELDS[part][1]
            sources.append(value)
        if name.startswith("cmp_"):
            self.write_operand(target, _to_mask(compare_lanes(name, *sources) & self.active))
            return
        if name == "cvt_pk_fp8_f32":
            shift = 16 * (modifiers.get("op_sel") == "[0,0,1]")
            pair = self.to_fp8(sources[0]) | self.to_fp8(sources[1]) << 8
            result = self.read_lanes(target) & (WORD_MASK ^ 0xFFFF << shift) | pair << shift
        elif name == "fma_mix_f32":
            half_flags, upper_flags = (
                json.loads(modifiers.get(key, "[0,0,0]")) for key in ("op_sel_hi", "op_sel")
            )
            widened = (
                VECTOR_OPERATIONS["cvt_f32_f16"](source >> 16 * upper) if half else source
                for source, half, upper in zip(sources, half_flags, upper_flags, strict=True)
            )
            result = VECTOR_OPERATIONS["fma_f32"](*widened)
        elif name == "bitop3_b32":
            result = apply_truth_table(int(modifiers["bitop3"], 0), *sources)
        elif name == "fmac_f32":
            result = VECTOR_OPERATIONS["fma_f32"](*sources, self.read_lanes(target))
        else:
            result = VECTOR_OPERATIONS[name](*sources)
        if part := modifiers.get("dst_sel"):
            assert modifiers["dst_unused"] == "UNUSED_PAD"
            result = (result & _SUBWORD_FIELDS[part][1]) << _SUBWORD_FIELDS[part][0]
        self.write_operand(target, result)

    def _execute_shuffle(self, name, operands, modifiers):
        if name == "swizzle_b32":
            source = LANE_IDS ^ int(re.fullmatch(r"swizzle\(SWAP,(\d+)\)", modifiers["offset"])[1])
        else:
            assert name == "bpermute_b32" and not modifiers, name
            source = self.read_lanes(operands[1]) // 4 % 64
        self.write_operand(operands[0], (self.read_lanes(operands[-1]) * self.active)[source])

    def _execute_memory_access(self, name, operands, modifiers):
        operation, width = name.split("_")
        register, address = operands[:2] if operation == "load" else operands[1::-1]
        base = 0 if operands[2] == "off" else self.read_operand(operands[2])
        addresses = self.read_lanes(address) + (base + int(modifiers.get("offset", "0"))) % 2**64
        active, size = self.active, _ACCESS_SIZES[width]
        if not active.any():
            return
        data, index = self.memory.resolve_addresses(addresses[active], size)
        _, first_index, count = _parse_register(register)
        registers = self.vgprs[first_index : first_index + count]
        if operation == "load":
            loaded = np.zeros((len(index), 4 * count), np.uint8)
            loaded[:, :size] = data[index]
            registers[:, active] = loaded.view(np.uint32).T
        else:
            words = np.ascontiguousarray(registers[:, active].T, np.uint32)
            data[index] = words.view(np.uint8)[:, :size]
