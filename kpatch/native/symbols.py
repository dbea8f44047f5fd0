"""Read the symbols of object files and shared libraries with binutils."""

import re
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Literal, NamedTuple

from kpatch.native.cpp import remove_nested
from kpatch.native.toolchain import run_command

BINUTILS_HINT = "kpatch needs GNU binutils, which the package g++ depends on."
_WRITABLE_SECTION = re.compile(r"\.t?bss|\.tdata|\.data(?!\.rel\.ro)|\*COM\*")
_OPERATOR = re.compile(r"\boperator\b\s*(?:\(\)|[^\w\s(:]*)")

Binding = Literal["undefined", "local", "weak", "strong"]


class Symbol(NamedTuple):
    name: str
    """The mangled name."""
    binding: Binding
    is_variable: bool
    """Whether it is writable data that the source declares, unlike a guard or a vtable."""
    components: tuple[str, ...]
    """The parts of the qualified name without any arguments, such as `vllm`, `launch`, `cache`."""


def read_symbols(object_path: Path) -> list[Symbol]:
    command = ["nm", "--format=sysv", "--no-sort", str(object_path)]
    output = run_command(command, "list the symbols of an object file", hint=BINUTILS_HINT)
    rows = [[field.strip() for field in line.split("|")] for line in output.splitlines()]
    rows = [row for row in rows if len(row) == 7]
    symbols = []
    for row, demangled in zip(rows, _demangle_names(row[0] for row in rows), strict=True):
        name, _, letter, _, _, _, section = row
        binding: Binding = "strong" if letter.isupper() else "local"
        if section == "*UND*":
            binding = "undefined"
        elif letter in "WVu":
            binding = "weak"
        is_variable = bool(_WRITABLE_SECTION.match(section)) and not name.startswith(("_ZG", "_ZT"))
        symbols.append(Symbol(name, binding, is_variable, _split_name(demangled)))
    return symbols


def read_dynamic_symbols(library_path: Path, *, defined: bool) -> set[str]:
    """Return the exports or the required imports of a library, with `@VERSION` if they have one."""
    selection = "--defined-only" if defined else "--undefined-only"
    command = ["nm", "--dynamic", "--no-sort", "--portability", selection, str(library_path)]
    output = run_command(command, f"list the symbols of {library_path}", hint=BINUTILS_HINT)
    rows = (line.split() for line in output.splitlines())
    return {row[0] for row in rows if row[1] not in "wv"}


def _demangle_names(names: Iterable[str]) -> list[str]:
    with tempfile.NamedTemporaryFile("w") as file:
        # `_` keeps the list from being empty, in which case c++filt would read its input.
        file.write("\n".join(["_", *names]))
        file.flush()
        command = ["c++filt", "--no-params", "--no-recurse-limit", f"@{file.name}"]
        return run_command(command, "demangle symbols", hint=BINUTILS_HINT).splitlines()[1:]


def _split_name(demangled: str) -> tuple[str, ...]:
    text = _OPERATOR.sub("operator ", demangled)
    for brackets in ("()", "{}", "[]", "<>"):
        text = remove_nested(text, brackets)
    # A part may have a prefix such as `vtable for`.
    words = (re.findall(r"\b(?!const\b)[A-Za-z_]\w*", part) for part in text.split("::"))
    return tuple(part[-1] for part in words if part)
