"""Find the AITER modules that are built from a source file, without running AITER's code.

Paths are full paths: `aiter_meta/csrc/cache.cu` is `csrc/cache.cu` in AITER's repository.
"""

from __future__ import annotations

import ast
import fnmatch
import json
import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import cache
from itertools import product
from typing import Any, NamedTuple

from kpatch.errors import Drift

AITER, AITER_META = "aiter", "aiter_meta"
BUILD_CONFIG = f"{AITER}/jit/optCompilerConfig.json"

FileChanges = Mapping[str, tuple[bytes | None, bytes | None]]
"""The original and the new content of each changed file. None means that it does not exist."""

_CSRC, _THIRD_PARTY = f"{AITER_META}/csrc", f"{AITER_META}/3rdparty"
_TEMPLATES, _CK = f"{_CSRC}/cpp_itfs", f"{_THIRD_PARTY}/composable_kernel"
# The variables of aiter/jit/core.py that the expressions in BUILD_CONFIG use.
_VARIABLES = {
    "AITER_ROOT_DIR": ".",
    "AITER_META_DIR": AITER_META,
    "AITER_CSRC_DIR": _CSRC,
    "AITER_GRADLIB_DIR": f"{AITER_META}/gradlib",
    "AITER_ASM_DIR": f"{AITER_META}/hsa",
    "CK_DIR": _CK,
    "CK_3RDPARTY_DIR": _CK,
    "CK_HELPER_DIR": f"{_THIRD_PARTY}/ck_helper",
    "HIP_KITTENS_DIR": f"{_THIRD_PARTY}/HipKittens",
    "this_dir": f"{AITER}/jit",
}
_DEFAULT_INCLUDE_DIRECTORIES = (
    *(f"{_THIRD_PARTY}/ck_helper", f"{_CK}/include", f"{_CK}/library/include"),
    *(f"{_THIRD_PARTY}/HipKittens/include", f"{_CSRC}/include"),
)
_INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]*(["<])([^">\n]+)', re.MULTILINE)
_QUOTED_FILE = re.compile(r"""["'<]([\w./{}+-]+\.(?:h|hpp|cuh|inc|inl|cu|cpp|hip|jinja|json))\b""")
_IMPORT = re.compile(r"^[ \t]*(?:from +([\w.]+) +)?import +(\([^)]*|.*)", re.MULTILINE)
_TEMPLATE_NAME = re.compile(r"""^MD_NAME = ["'](\w+)""", re.MULTILINE)


class _Module(NamedTuple):
    name: str
    inputs: list[str]
    """The source files, generator scripts and generator inputs."""
    include_directories: tuple[str, ...]


def parse_build_config(data: bytes | None) -> dict[str, dict[str, Any]]:
    """Return the entries of BUILD_CONFIG by module name. Raise `Drift` if it is invalid."""
    if data is None:
        raise Drift(f"{BUILD_CONFIG} does not exist")
    try:
        config = json.loads(data)
    except ValueError as error:
        raise Drift(f"{BUILD_CONFIG} is not valid JSON: {error}") from None
    if not (isinstance(config, dict) and all(isinstance(e, dict) for e in config.values())):
        raise Drift(f"{BUILD_CONFIG} does not map module names to objects")
    return config


def find_affected_modules(
    changes: FileChanges, paths: Iterable[str], read_original: Callable[[str], bytes | None]
) -> dict[str, list[str]]:
    """Map the name of each module that `changes` affect to the changed paths that affect it.

    `paths` are the original files of aiter_meta. Raise `Drift` if the sources of a module are
    unknown. Every `#include` counts, even in a disabled `#if` branch.
    """

    def read_file(path: str) -> bytes | None:
        old, new = changes[path] if path in changes else (read_original(path), None)
        return old if new is None else new

    config = parse_build_config(read_file(BUILD_CONFIG))
    old_config = parse_build_config(read_original(BUILD_CONFIG))
    # Third-party code includes none of AITER's files, and has thousands of headers.
    has_third_party_change = any(path.startswith(f"{_THIRD_PARTY}/") for path in changes)
    graph = _SourceGraph(
        {
            path
            for path in (*paths, *changes)
            if has_third_party_change or not path.startswith(f"{_THIRD_PARTY}/")
        },
        read_file,
    )
    affected: dict[str, set[str]] = defaultdict(set)
    for module in (
        *(graph.parse_module(*item) for item in config.items()),
        *graph.iter_templates(),
    ):
        affected[module.name] |= graph.collect_dependencies(module).intersection(changes)
    for name in {*config, *old_config}:
        if config.get(name) != old_config.get(name):
            affected[name].add(BUILD_CONFIG)
    return {name: sorted(affected[name]) for name in sorted(affected) if affected[name]}


def _expand_expression(node: ast.expr) -> list[str]:
    """Return every string that `node` can evaluate to, with `*` for each unknown part."""

    def join_parts(parts: Iterable[ast.expr], separator: str = "") -> list[str]:
        return list(map(separator.join, product(*map(_expand_expression, parts))))

    match node:
        case ast.Constant(value):
            return [] if value is None else [str(value)]
        case ast.Name(name):
            return [_VARIABLES.get(name, "*")]
        case ast.FormattedValue(value):
            return _expand_expression(value)
        case ast.JoinedStr(parts):
            return join_parts(parts)
        case ast.BinOp(left, ast.Add(), right) if not isinstance(left, ast.List):
            return join_parts([left, right])
        case ast.Call(function, arguments) if ast.unparse(function) == "os.path.join":
            return join_parts(arguments, "/")
        case ast.IfExp(_, body, alternative):
            return [*_expand_expression(body), *_expand_expression(alternative)]
        case ast.List(elements):
            return [text for element in elements for text in _expand_expression(element)]
    return ["*"]


def _parse_field(name: str, entry: Mapping[str, Any], key: str) -> Iterator[str]:
    """Yield the possible values of `entry[key]`, which is a Python expression or a list of them."""
    field = entry.get(key) or []
    for expression in field if isinstance(field, list) else [field]:
        try:
            values = _expand_expression(ast.parse(str(expression).strip(), mode="eval").body)
        except (SyntaxError, ValueError, RecursionError):
            values = ["*"]
        if any(value.startswith("*") for value in values):
            raise Drift(f"`{key}` of {name} in {BUILD_CONFIG} is not a known path: {expression!r}")
        yield from filter(None, values)


class _SourceGraph:
    """The dependencies between AITER's files: includes, imports and names in generator scripts."""

    def __init__(self, paths: Collection[str], read_file: Callable[[str], bytes | None]) -> None:
        self._paths = paths
        self._read_file = read_file
        self._children: dict[str, list[str]] = defaultdict(list)
        for path in paths:
            self._children[posixpath.dirname(path)].append(path)
        self._parse_includes = cache(lambda path: _INCLUDE.findall(self._read_text(path)))
        self._find_script_inputs = cache(lambda *key: list(self._iter_script_inputs(*key)))

    def parse_module(self, name: str, entry: Mapping[str, Any]) -> _Module:
        inputs = []
        for source in map(posixpath.normpath, _parse_field(name, entry, "srcs")):
            # AITER compiles the files in a directory, but not those in its subdirectories.
            inputs += [p for p in self._children.get(source, ()) if p.endswith((".cu", ".cpp"))]
            inputs += self._match_paths(source)
        for command in _parse_field(name, entry, "blob_gen_cmd"):
            for argument in re.split(r"[\s:=]+", command):
                if argument.startswith(f"{AITER_META}/"):
                    inputs += self._match_paths(argument)
            if match := re.search(r"/hsa/codegen\.py .*?-m (\w+)", command):
                inputs += self._match_paths(f"{AITER_META}/hsa/*/{match[1]}/*.csv")
        extra_directories = [
            directory
            for pattern in map(posixpath.normpath, _parse_field(name, entry, "extra_include"))
            for directory in (
                fnmatch.filter(self._children, pattern) if "*" in pattern else [pattern]
            )
        ]
        directories = (*_DEFAULT_INCLUDE_DIRECTORIES, *extra_directories, f"{_CSRC}/include/torch")
        return _Module(name, inputs, directories)

    def iter_templates(self) -> Iterator[_Module]:
        """Yield the operators in csrc/cpp_itfs, which AITER builds from Jinja templates."""
        for path in self._match_paths(f"{_TEMPLATES}/*.py"):
            for name in _TEMPLATE_NAME.findall(self._read_text(path)):
                directories = (posixpath.dirname(path), _TEMPLATES, f"{_CSRC}/include/ck_tile")
                yield _Module(name, [path], (*directories, *_DEFAULT_INCLUDE_DIRECTORIES))

    def collect_dependencies(self, module: _Module) -> set[str]:
        """Return the inputs of `module`, and every file that they use directly or indirectly."""
        script_directories = tuple(
            sorted({posixpath.dirname(path) for path in module.inputs if path.endswith(".py")})
        )
        visited: set[str] = set()
        queue = list(module.inputs)
        while queue:
            if (path := queue.pop()) in visited:
                continue
            visited.add(path)
            if path.endswith(".py"):
                queue += self._find_script_inputs(
                    path, script_directories, module.include_directories
                )
                continue
            for delimiter, name in self._parse_includes(path):
                local = [posixpath.dirname(path)] if delimiter == '"' else []
                candidates = (
                    posixpath.normpath(f"{directory}/{name}")
                    for directory in (*local, *module.include_directories)
                )
                if included := next(filter(self._paths.__contains__, candidates), None):
                    queue.append(included)
        return visited

    def _iter_script_inputs(
        self, path: str, script_directories: Collection[str], include_directories: Collection[str]
    ) -> Iterator[str]:
        """Yield the files that the script at `path` imports, or names in a string."""
        text, local = self._read_text(path), (posixpath.dirname(path), *script_directories)
        for package, names in _IMPORT.findall(text):
            for name, directory in product(
                ["", *re.findall(r"[\w.]+", names)], (*local, AITER_META)
            ):
                stem = f"{directory}/{f'{package}.{name}'.strip('.').replace('.', '/')}"
                yield from filter(self._paths.__contains__, (f"{stem}.py", f"{stem}/__init__.py"))
        for name in set(_QUOTED_FILE.findall(text)):
            # A leading placeholder is a directory. Any other is a part of the name.
            pattern = re.sub(r"\{[^{}]*\}", "*", re.sub(r"^\{[^{}]*\}/", "", name))
            if not posixpath.basename(pattern).startswith("*."):
                # The script can join the name with any of its subdirectories.
                subdirectories = (f"{directory}/*" for directory in local)
                for directory in (*local, *subdirectories, *include_directories, AITER_META):
                    yield from self._match_paths(f"{directory}/{pattern}")

    def _match_paths(self, pattern: str) -> list[str]:
        pattern = posixpath.normpath(pattern)
        if "*" not in pattern:
            return [pattern] if pattern in self._paths else []
        prefix = pattern.partition("*")[0]
        return fnmatch.filter([path for path in self._paths if path.startswith(prefix)], pattern)

    def _read_text(self, path: str) -> str:
        return (self._read_file(path) or b"").decode(errors="replace")
