"""Index a C++ file without preprocessing it: its directives, and the names in its declarations.

All branches of a conditional are indexed, so a result is a superset of what a compiler would see.
"""

import heapq
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

IDENTIFIER = re.compile(r"\b[A-Za-z_]\w*")
_LITERAL = (
    r"""R"(?P<delimiter>[^(\s"]*)\(.*?\)(?P=delimiter)"|"(?:\\.|[^"\\\n])*"|"""
    r"""'(?<![0-9a-fA-F]')(?:\\.|[^'\\\n])+'"""
)
_COMMENT_OR_LITERAL = re.compile(rf"//(?:\\\r?\n|[^\n])*|/\*.*?\*/|{_LITERAL}", re.DOTALL)
_DIRECTIVE = re.compile(r"^[ \t]*#[ \t]*(\w*)((?:\\\r?\n|[^\n])*)", re.MULTILINE)
_NAMESPACE_HEAD = re.compile(r'\bnamespace\b([\w\s:]*)$|\bextern\s*"\s*"\s*$')
_LIBRARY_HEAD = re.compile(r"\b(?:STABLE_)?TORCH_LIBRARY\w*\s*\(")
_FUNCTION_NAME = re.compile(r"\b((?:\w+\s*::\s*)*~?\w+)\s*\(\)")
_CLASS_NAME = re.compile(r"\b(?:class|struct|union)\s+(?:\w+\(\)\s*)*(\w+)\s*(?:final\s*)?(?::|$)")
_VARIABLE_NAME = re.compile(r"(\w+)\s*(?:\[[^=]*\]\s*)?(?:=|$)")
_BLOCK_DECLARATION = re.compile(r"(?:extern\s[^;(={]*?|void\s+)\b(\w+)\s*[(;\[]")
# A file that is included in a function's body has statements at its top level.
_STATEMENT_KEYWORD = re.compile(r"\b(?:return|else|do|case|throw)\b|\bdefault\s*:")
_USE_IN_HEAD = re.compile(r"\b(\w+)(?=\s*[(<])|(?:=|[(,]\s*&)\s*&?(?:\w+::)*(\w+)")
_NOT_EXTERNAL = re.compile(r"\b(?:static|inline|constexpr|__device__|__global__)\b")
# A member access does not refer to a free function or to a global variable.
_USED_IDENTIFIER = re.compile(r"(?<![\w.])(?<!->)[A-Za-z_]\w*")


class Directive(NamedTuple):
    start: int
    end: int
    keyword: str
    argument: str

    @property
    def is_conditional(self) -> bool:
        return self.keyword.startswith(("if", "el", "endif"))


class LibraryBlock(NamedTuple):
    """The offsets of a `TORCH_LIBRARY(...) {...}` block, or of one of that macro's variants."""

    start: int
    body_start: int
    body_end: int


@dataclass
class Outline:
    """The unqualified names at namespace scope. A member counts under the name of its class."""

    namespaces: set[str] = field(default_factory=set)
    classes: set[str] = field(default_factory=set)
    definitions: set[str] = field(default_factory=set)
    external_functions: set[str] = field(default_factory=set)
    """The defined host functions that are neither static nor inline."""
    declarations: set[str] = field(default_factory=set)
    uses: set[str] = field(default_factory=set)
    """The identifiers in bodies, initializers and macros, except those in library blocks."""
    heads: dict[str, list[str]] = field(default_factory=dict)
    """For each function, the text of its prototypes and the text before its bodies."""
    library_blocks: list[LibraryBlock] = field(default_factory=list)


class CppFile:
    def __init__(self, content: bytes) -> None:
        self.text = content.decode("latin-1")

    @cached_property
    def uncommented(self) -> str:
        """The text with spaces in place of comments. All offsets are the same as in `text`."""
        return _COMMENT_OR_LITERAL.sub(
            lambda match: blank_text(match[0]) if match[0][0] == "/" else match[0], self.text
        )

    @cached_property
    def _without_literals(self) -> str:
        return _COMMENT_OR_LITERAL.sub(
            lambda match: f'"{blank_text(match[0][1:-1])}"', self.uncommented
        )

    @cached_property
    def code(self) -> str:
        """The text with spaces in place of comments, directives and the contents of literals."""
        return _DIRECTIVE.sub(lambda match: blank_text(match[0]), self._without_literals)

    @cached_property
    def directives(self) -> list[Directive]:
        return [
            Directive(*match.span(), match[1], self.uncommented[slice(*match.span(2))].strip())
            for match in _DIRECTIVE.finditer(self._without_literals)
        ]

    def get_conditions(self, offset: int) -> tuple[tuple[Directive, ...], ...]:
        """Return, for each conditional around `offset`, its directives before that offset."""
        stack: list[tuple[Directive, ...]] = []
        for directive in self.directives:
            if directive.end >= offset:
                break
            if directive.keyword.startswith("if"):
                stack.append((directive,))
            elif directive.is_conditional and stack:
                branches = stack.pop()
                if directive.keyword != "endif":
                    stack.append((*branches, directive))
        return tuple(stack)

    @cached_property
    def outline(self) -> Outline:
        outline = Outline()
        for start, body_start, end in self._iter_declarations(outline.namespaces):
            head = self.code[start:body_start]
            if end > body_start and (match := _LIBRARY_HEAD.search(head)):
                outline.library_blocks.append(
                    LibraryBlock(start + match.start(), body_start + 1, end)
                )
                continue
            _index_head(outline, head, has_body=end > body_start)
            outline.uses.update(_USED_IDENTIFIER.findall(self.code, body_start, end))
            outline.declarations.update(_BLOCK_DECLARATION.findall(self.code, body_start, end))
        for directive in self.directives:
            if directive.keyword == "define":
                macro = self._without_literals[directive.start : directive.end]
                outline.uses.update(_USED_IDENTIFIER.findall(macro))
                outline.declarations.update(_BLOCK_DECLARATION.findall(macro))
        return outline

    def _iter_declarations(self, namespaces: set[str]) -> Iterator[tuple[int, int, int]]:
        """Yield the offsets of the start, the `{` and the end of each top-level declaration."""
        code = self.code
        events = heapq.merge(
            ((match.start(), match[0]) for match in re.finditer(r"[{};]", code)),
            ((entry.start, entry.keyword) for entry in self.directives if entry.is_conditional),
        )
        start = body_start = depth = 0
        depths_at_if: list[int] = []
        for offset, token in events:
            if token == ";":
                if not depth:
                    yield start, offset, offset
                    start = offset + 1
            elif token == "{":
                if not depth and (match := _NAMESPACE_HEAD.search(code, start, offset)):
                    namespaces.update(IDENTIFIER.findall(match[1] or ""))
                    yield start, match.start(), match.start()
                    start = offset + 1
                    continue
                body_start, depth = (body_start if depth else offset), depth + 1
            elif token == "}":
                if depth > 1:
                    depth -= 1
                elif depth and code.count("(", start, body_start) > code.count(
                    ")", start, body_start
                ):
                    depth = 0  # The braces belong to a default argument or a macro's argument.
                else:
                    yield start, body_start if depth else offset, offset
                    start, depth = offset + 1, 0
            elif token.startswith("if"):
                depths_at_if.append(depth)
            elif depths_at_if and token == "endif":
                depths_at_if.pop()
            elif depths_at_if:  # Each branch may open or close the same block.
                depth = depths_at_if[-1]
        yield start, body_start if depth else len(code), len(code)


def _index_head(outline: Outline, head: str, *, has_body: bool) -> None:
    """Add the names in `head`, the part of a declaration before its `{` or `;`, to `outline`."""
    if head.isspace() or not head:
        return
    flat_head = remove_nested(remove_nested(head, "()", "()"), "<>").strip()
    declarator, _, initializer = flat_head.partition("=")
    functions = list(_FUNCTION_NAME.finditer(declarator))
    names = set(IDENTIFIER.findall(" ".join(match[1] for match in functions)))
    is_prototype = bool(functions and functions[0].start()) and not initializer
    # Operators and members are used without their names, so a declaration counts as a use.
    if re.search(r"\boperator\b", head):
        outline.declarations.add("operator")
        outline.uses.add("operator")
    if has_body and (match := _CLASS_NAME.search(flat_head)):
        for group in (outline.classes, outline.definitions, outline.declarations):
            group.add(match[1])
        names = set()
    elif functions and (has_body or (is_prototype and not _STATEMENT_KEYWORD.search(head))):
        (outline.definitions if has_body else outline.declarations).update(names)
        if has_body and not _NOT_EXTERNAL.search(declarator):
            outline.external_functions.update(names)
        for name in names:
            outline.heads.setdefault(name, []).append(head)
        # Parameter names are not uses, but default arguments and member initializers may be.
        outline.uses.update({name for pair in _USE_IN_HEAD.findall(head) for name in pair} - names)
        return
    elif functions:  # A macro invocation may declare any of its arguments.
        outline.declarations.update(IDENTIFIER.findall(head))
        names = set()
    elif match := _VARIABLE_NAME.search(flat_head):
        is_definition = not re.search(r"\b(?:extern|using|typedef|class|struct)\b", declarator)
        (outline.definitions if is_definition else outline.declarations).add(match[1])
        names = {match[1]} if is_definition or "extern" in declarator else set()
    outline.uses.update(set(_USED_IDENTIFIER.findall(head)) - names)


def blank_text(text: str) -> str:
    """Replace all characters of `text` except newlines with spaces."""
    return "\n".join(" " * len(line) for line in text.split("\n"))


def remove_nested(text: str, brackets: str, replacement: str = "") -> str:
    """Replace each outermost pair of the two characters `brackets`, with its contents."""
    opening, closing = map(re.escape, brackets)
    innermost = re.compile(f"{opening}[^{opening}{closing}]*{closing}")
    replaced_count = 1
    while replaced_count:
        text, replaced_count = innermost.subn("\0", text)
    return text.replace("\0", replacement)


def split_arguments(code: str, start: int) -> list[tuple[int, int]]:
    """Return the spans of the arguments in the parentheses that open at `start` in `code`."""
    spans, depth, argument_start = [], 0, start + 1
    for match in re.compile(r"[(){}\[\],]").finditer(code, start):
        depth += (match[0] in "({[") - (match[0] in ")}]")
        if depth == 0 or (depth == 1 and match[0] == ","):
            spans.append((argument_start, match.start()))
            argument_start = match.end()
        if depth == 0:
            break
    return spans
