"""The content of a file at one step of a plan, and functions that decode and compile it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from kpatch.errors import Drift

if TYPE_CHECKING:
    import libcst as cst

    from kpatch.api.host import Host

    _SerializedNodes = dict[cst.CSTNode | tuple[cst.CSTNode, str], str]

_NESTING_ERROR = "the code is nested too deeply for Python to compile"


class BuiltFile(NamedTuple):
    """A file that is built only by `apply`. Equal recipes are assumed to give equal bytes."""

    build: Callable[[Host], bytes]
    recipe: str
    summary: str


class FileContent:
    """A file as bytes or as a syntax tree, converted lazily so that patches share one parse."""

    def __init__(self, path: str, value: bytes | cst.Module) -> None:
        self._path = path
        self._data = value if isinstance(value, bytes) else None
        self._syntax = None if isinstance(value, bytes) else value
        self._is_parsed_from_bytes = isinstance(value, bytes)
        self._serialized_nodes: _SerializedNodes = {}
        """The code of each top-level node, and of each class member by its indentation."""

    @property
    def data(self) -> bytes:
        if self._data is None:
            self._data = self._serialize_module()
        return self._data

    @property
    def syntax(self) -> cst.Module:
        if self._syntax is None:
            self._syntax = _parse_module(self._path, self.data)
        return self._syntax

    def replace_syntax(self, syntax: cst.Module) -> FileContent:
        """Return a new version of this file with the tree `syntax`.

        Raise Drift if libcst would change a line that no edit touched.
        """
        if self._is_parsed_from_bytes and not self._serialized_nodes:
            self._serialized_nodes = dict(_serialize_unedited(self._path, self.syntax, self.data))
        edited = FileContent(self._path, syntax)
        edited._serialized_nodes = self._serialized_nodes
        return edited

    def _serialize_module(self) -> bytes:
        """Serialize the tree. Statements are cached for all versions of the file."""
        module = self.syntax
        if not (module.body and module.has_trailing_newline):
            return module.bytes
        nodes = [*module.header, *module.body, *module.footer]
        return "".join(map(self._serialize_top_level_node, nodes)).encode(module.encoding)

    def _serialize_top_level_node(self, node: cst.CSTNode) -> str:
        import libcst as cst

        if node not in self._serialized_nodes:
            self._serialized_nodes[node] = (
                self._serialize_class(node, node.body)
                if isinstance(node, cst.ClassDef)
                and isinstance(node.body, cst.IndentedBlock)
                and node.body.body
                else self.syntax.code_for_node(node)
            )
        return self._serialized_nodes[node]

    def _serialize_class(self, node: cst.ClassDef, block: cst.IndentedBlock) -> str:
        """Serialize a class by member, so that editing one method does not repeat the others."""
        import libcst as cst

        module = self.syntax
        # libcst writes the line `pass` for a block without statements.
        indent = module.default_indent if block.indent is None else block.indent
        pass_line = f"{indent}pass{module.default_newline}"

        def serialize_block(
            body: Sequence[cst.BaseStatement], footer: Sequence[cst.EmptyLine] = ()
        ) -> str:
            code = module.code_for_node(cst.IndentedBlock(body, indent=block.indent, footer=footer))
            return code.removeprefix(module.default_newline)

        for member in block.body:
            if (member, indent) not in self._serialized_nodes:
                self._serialized_nodes[member, indent] = serialize_block([member])
        header = module.code_for_node(
            node.with_changes(body=block.with_changes(body=(), footer=()))
        )
        members = "".join(self._serialized_nodes[member, indent] for member in block.body)
        footer = serialize_block((), block.footer)
        return header.removesuffix(pass_line) + members + footer.removeprefix(pass_line)


def _serialize_unedited(path: str, syntax: cst.Module, data: bytes) -> _SerializedNodes:
    """Return the code of the nodes in `syntax`. Raise Drift unless it reproduces `data`."""
    content = FileContent(path, syntax)
    if content.data != data:
        raise Drift(f"{path} has formatting that libcst cannot write back byte for byte")
    return content._serialized_nodes


def decode_text(data: bytes, path: str = "a source file") -> str:
    """Decode `data` as Python does: in its declared encoding, with `\\n` line endings."""
    from importlib.util import decode_source

    try:
        return decode_source(data)
    except (SyntaxError, UnicodeDecodeError, LookupError) as error:
        raise Drift(f"expected text in {path}, found other bytes ({error})") from None


def find_syntax_error(path: str, data: bytes) -> str:
    """Return the error from compiling `data` in this interpreter, or "" if it compiles."""
    import warnings

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            compile(data, path, "exec", dont_inherit=True)
    except SyntaxError as error:
        return f"line {error.lineno or 1}: {error.msg}"
    except ValueError as error:
        return str(error)
    except (RecursionError, MemoryError):  # The parser raises MemoryError at its depth limit.
        return _NESTING_ERROR
    return ""


def find_new_syntax_error(path: str, data: bytes, original: bytes | None) -> str:
    """Return the syntax error that changing `original` to `data` introduces, or "" if none."""
    syntax_error = find_syntax_error(path, data) if path.endswith(".py") else ""
    if syntax_error and original is not None and find_syntax_error(path, original):
        # vLLM may use syntax that is too new for kpatch's interpreter, but that libcst supports.
        try:
            _parse_module(path, data)
        except Drift:
            return f"neither the edited file nor the original parses: {syntax_error}"
        return ""
    return syntax_error


def _parse_module(path: str, data: bytes) -> cst.Module:
    import libcst as cst

    # libcst's parser has no depth limit, so deeply nested code would overflow the stack.
    syntax_error = find_syntax_error(path, data)
    if syntax_error.endswith((_NESTING_ERROR, "too many nested parentheses")):
        raise Drift(f"{path} does not parse ({syntax_error}); restore it or reinstall vLLM")
    try:
        return cst.parse_module(data)
    except (cst.ParserSyntaxError, cst.CSTValidationError, SyntaxError, ValueError) as error:
        syntax_error = syntax_error or str(error).splitlines()[0]
        raise Drift(
            f"{path} does not parse ({syntax_error}); restore it or reinstall vLLM"
        ) from None
