"""Read the op registrations in vLLM's library blocks, and rewrite them for a second library."""

import re
from collections.abc import Collection, Iterator
from typing import NamedTuple

from kpatch.native.cpp import (
    IDENTIFIER,
    CppFile,
    LibraryBlock,
    blank_text,
    remove_nested,
    split_arguments,
)

# The dispatcher reports the file of each registration, which shows that the kernel is rebuilt.
REBUILT_ROOT = "kpatch-rebuilt"
_PRELUDE = """\
#define KPATCH_QUOTE(text) #text
#define KPATCH_EXPAND_AND_QUOTE(text) KPATCH_QUOTE(text)
#define KPATCH_FRAGMENT(name, variable) TORCH_LIBRARY_FRAGMENT(name, variable)
#define KPATCH_RECORD(name, rest) \\
  { __attribute__((used)) static const char kpatch_record[] = \\
      "kpatch-op " KPATCH_EXPAND_AND_QUOTE(name) rest; }
"""
_RECORD = re.compile(rb"kpatch-op (\w+)::([\w.]+) (\w+)\0")
_FRAGMENT_MACROS = {
    "TORCH_LIBRARY": "KPATCH_FRAGMENT",
    "TORCH_LIBRARY_EXPAND": "KPATCH_FRAGMENT",
    "STABLE_TORCH_LIBRARY": "STABLE_TORCH_LIBRARY_FRAGMENT",
}
_STRING = re.compile(r'"((?:\\.|[^"\\])*)"')
_DISPATCH_KEY = re.compile(r"\s*(?:\w+::k|(?:\w+::)?DispatchKey::)(\w+)\s*")
# torch stores a kernel without a dispatch key under this one.
_DEFAULT_KEY = "CompositeImplicitAutograd"


class Statement(NamedTuple):
    """A statement in a library block. `op` is empty if it is not a call of `def` or `impl`."""

    start: int
    end: int
    namespace: str
    """The namespace as it is written, which may contain macros."""
    op: str = ""
    schema: str = ""
    dispatch_key: str = ""
    function: str = ""
    """The expression for the kernel. It is empty if the statement only defines a schema."""
    replacement: str = ""
    """A statement that registers the same kernel, and does not define the op."""

    @property
    def function_names(self) -> set[str]:
        """The unqualified names in `function`."""
        unqualified = re.sub(r"\w+\s*::|\bTORCH_(?:BOX|FN)\b", " ", self.function)
        return set(IDENTIFIER.findall(unqualified))


class RegisteredOp(NamedTuple):
    name: str
    """The qualified name, such as `_C::scaled_fp4_quant.out`."""
    dispatch_key: str


def parse_statements(file: CppFile) -> list[Statement]:
    """Return the statements of all library blocks in `file`."""
    if "TORCH_LIBRARY" not in file.text:
        return []
    return [
        statement
        for block in file.outline.library_blocks
        for statement in _iter_statements(file, block)
    ]


def _iter_statements(file: CppFile, block: LibraryBlock) -> Iterator[Statement]:
    code = file.code
    head_arguments = split_arguments(code, code.index("(", block.start))
    namespace, *keys, variable = (
        " ".join(code[start:end].split()) for start, end in head_arguments
    )
    block_key = keys[0] if keys and keys[0] != "CatchAll" else _DEFAULT_KEY
    call_pattern = re.compile(rf"{re.escape(variable)}\s*\.\s*(def|impl)\s*\(\s*\"")
    offset = block.body_start
    while match := re.compile(r"\S").search(code, offset, block.body_end):
        start = match.start()
        call = call_pattern.match(code, start)
        spans = split_arguments(code, code.index("(", start)) if call else []
        terminator = re.compile(r"\)\s*;").match(code, spans[-1][1]) if spans else None
        if not call or not terminator:
            offset = code.find(";", start, block.body_end) + 1 or block.body_end
            yield Statement(start, offset, namespace)
            continue
        offset = terminator.end()
        literals = _STRING.findall(file.uncommented, *spans[0])
        text = re.sub(r"\\(.)", r"\1", "".join(literals))
        op = text.partition("(")[0].strip()
        arguments = [file.uncommented[start:end] for start, end in spans[1:]]
        key_match = _DISPATCH_KEY.fullmatch(arguments[0]) if arguments else None
        function = ",".join(arguments[1:] if key_match else arguments).strip()
        if call[1] == "def" and (function.startswith("{") or "Tag::" in function):
            function = ""
        yield Statement(
            start,
            offset,
            namespace,
            op,
            text if "(" in text else "",
            key_match[1] if key_match else block_key,
            function,
            " ".join(f'{variable}.impl("{op}", {",".join(arguments)});'.split()),
        )


def describe_bindings(file: CppFile) -> list[tuple[str, ...]]:
    """Return the statements of `file` and their conditions, without comments or formatting."""
    descriptions = []
    for statement in parse_statements(file):
        conditions = [
            directive.keyword + directive.argument
            for branches in file.get_conditions(statement.start)
            for directive in branches
        ]
        text = file.uncommented[statement.start : statement.end].replace('"', "")
        parts = (statement.op, statement.namespace, statement.dispatch_key, text, *conditions)
        descriptions.append(tuple("".join(part.split()) for part in parts))
    return sorted(descriptions)


def describe_signatures(file: CppFile, function_name: str) -> set[str]:
    """Return the return type and the parameter types of each `function_name` in `file`."""
    signatures = set()
    for head in file.outline.heads.get(function_name, []):
        match = re.search(rf"\b{function_name}\s*\(", head)
        if match is None:
            continue
        start, end = match.end(), split_arguments(head, match.end() - 1)[-1][1]
        parameters = re.sub(r"=[^,]*", "", remove_nested(head[start:end], "()"))
        types = re.sub(r"(?<=[\w&*>])[\s&*]*?\b(?<=[\s&*>])\w+\s*(?=,|$)", _keep_sigils, parameters)
        # `const` on a parameter that is passed by value is not part of the function's type.
        signature = re.sub(
            r"\b(?:const|static|inline)\b|\s", "", f"{head[: match.start()]}({types})"
        )
        signatures.add(signature)
    return signatures


def _keep_sigils(match: re.Match[str]) -> str:
    return re.sub(r"[^&*]", "", match[0])


def rewrite_bindings(path: str, file: CppFile, function_names: Collection[str]) -> str:
    """Return the text of `file`, registering only the kernels that refer to `function_names`.

    No op and no Python module is defined again. Directives stay, and so do line numbers. Each
    registration that is compiled leaves a record in the object file for `read_registered_ops`.
    """
    edits = []
    for statement in parse_statements(file):
        replacement = ""
        if not statement.function_names.isdisjoint(function_names):
            record = f'"::{statement.op} {statement.dispatch_key}"'
            replacement = f"{statement.replacement} KPATCH_RECORD({statement.namespace}, {record})"
        edits.append((statement.start, statement.end, replacement))
    for block in file.outline.library_blocks:
        macro = IDENTIFIER.findall(file.code, block.start, block.body_start)[0]
        edits.append((block.start, block.start + len(macro), _FRAGMENT_MACROS.get(macro, macro)))
    for match in re.finditer(r"\bREGISTER_EXTENSION\([^)]*\)", file.code):
        edits.append((*match.span(), ""))
    parts, offset = [_PRELUDE, f'#line 1 "{REBUILT_ROOT}/{path}"\n'], 0
    for start, end, replacement in sorted(edits):
        blank = blank_text(file.text[start:end]).strip(" ")
        parts += [file.text[offset:start], replacement, blank]
        offset = end
    return "".join([*parts, file.text[offset:]])


def find_unsupported_statement(file: CppFile) -> int | None:
    """Return the line of a statement that `rewrite_bindings` cannot keep or remove exactly."""
    for statement in parse_statements(file):
        has_directive = any(
            statement.start < directive.start < statement.end for directive in file.directives
        )
        if has_directive or not re.fullmatch(r"[\w.]+", statement.op):
            return file.text.count("\n", 0, statement.start) + 1
    return None


def read_registered_ops(object_content: bytes) -> set[RegisteredOp]:
    """Return the registrations in an object file that was compiled from rewritten bindings."""
    return {
        RegisteredOp(f"{namespace.decode()}::{op.decode()}", key.decode())
        for namespace, op, key in _RECORD.findall(object_content)
    }
