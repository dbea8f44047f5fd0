"""Find the names that edits leave unbound or shadow.

A file is compared with its original, so that only problems caused by the edits are reported. A
function is analyzed only if it changed, or if it mentions a top-level name whose bindings changed.
"""

from __future__ import annotations

import ast
import builtins
import re
import warnings
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import cache, partial
from typing import NamedTuple

from kpatch.planning.function_stubbing import filter_by_names, find_functions, stub_functions
from kpatch.planning.reaching_definitions import (
    UNBOUND,
    Binding,
    FlowAnalyzer,
    NameRead,
    Namespace,
    ResolvedName,
)

_PREDEFINED_NAMES = {*vars(builtins), "__file__", "__path__", "__builtins__", "__annotations__"}
_PREDEFINED_NAMES |= {"__cached__", "__class__", "__module__", "__qualname__"}
# The target interpreter may be newer than the one that runs kpatch.
_PREDEFINED_NAMES |= {"ExceptionGroup", "BaseExceptionGroup"}
_WRITES_GLOBALS = re.compile(rb"globals\(\)(\.update\(|\.setdefault\(|\[.*\] *=[^=])")
_GLOBAL = re.compile(rb"global (\w+(?: *, *\w+)*)")
_PARSE_ERRORS = (SyntaxError, ValueError, RecursionError, MemoryError)
_WORD = re.compile(r"\w+")
_MAX_REPORTED_NAMES = 3


class _BindingProblem(NamedTuple):
    scope: str
    name: str
    line: int
    description: str
    is_certain: bool
    """Whether the line raises an exception every time that it runs."""

    def format_message(self, path: str) -> str:
        scope = f", in {self.scope}" if self.scope else ""
        return f"{path}:{self.line}{scope}: `{self.name}` {self.description}"


def find_binding_errors(
    path: str,
    original: bytes | None,
    versions: Sequence[bytes | None],
    *,
    only_certain: bool = False,
) -> list[tuple[int, str]]:
    """Return the binding errors in the last of `versions`, as (index, message) pairs.

    The index identifies the version that introduced the error. With `only_certain`, only lines that
    always raise an exception are reported.
    """
    if not path.endswith(".py"):
        return []

    @cache
    def get_problems(step: int) -> dict[tuple[str, str], _BindingProblem]:
        problems = _compare_versions(path, original or b"", versions[step])
        return {
            (problem.scope, problem.name): problem
            for problem in reversed(problems)
            if problem.is_certain or not only_certain
        }

    def has_problem(key: tuple[str, str], step: int) -> bool:
        return key in get_problems(step)

    last = len(versions) - 1
    if not get_problems(last):
        return []
    steps_by_word = _index_steps_by_word([original, *versions])
    messages_by_step = defaultdict(list)
    for key, problem in reversed(get_problems(last).items()):
        # Parsing every version would take quadratic time, so bisect the versions that changed a
        # line with this name, which are the most likely cause.
        candidate_steps: Sequence[int] = steps_by_word.get(problem.name) or range(len(versions))
        first = bisect_left(candidate_steps[:-1], True, key=partial(has_problem, key))
        messages_by_step[candidate_steps[first]].append(problem.format_message(path))
    return [(step, _join_messages(messages_by_step[step])) for step in sorted(messages_by_step)]


def _join_messages(texts: list[str]) -> str:
    more = (
        [f"and {len(texts) - _MAX_REPORTED_NAMES} more names"]
        if len(texts) > _MAX_REPORTED_NAMES
        else []
    )
    return "; ".join([*texts[:_MAX_REPORTED_NAMES], *more])


def _index_steps_by_word(versions: Sequence[bytes | None]) -> dict[str, list[int]]:
    """Map each word to the indexes of the steps that added or removed a line containing it."""
    steps = defaultdict(list)
    before = (versions[0] or b"").splitlines()
    for step, version in enumerate(versions[1:]):
        after = (version or b"").splitlines()
        changed = set(before).symmetric_difference(after)
        for word in set(_WORD.findall(b"\n".join(changed).decode(errors="replace"))):
            steps[word].append(step)
        before = after
    return steps


def _compare_versions(path: str, original: bytes, edited: bytes | None) -> list[_BindingProblem]:
    if edited is None:
        return []
    # An unchanged function may bind a name that is declared `global`, so it must be analyzed too.
    global_names = _WORD.findall(b" ".join(_GLOBAL.findall(original + edited)).decode())
    unchanged = find_functions(original) & find_functions(edited)
    unchanged -= filter_by_names(global_names, unchanged)

    def parse_versions(stubbed_functions: set[bytes]) -> tuple[_FileVersion, _FileVersion]:
        return _FileVersion(path, original, stubbed_functions), _FileVersion(
            path, edited, stubbed_functions
        )

    try:
        old, new = parse_versions(unchanged)
        rebound = {name for name, *_ in old.get_top_level_bindings() ^ new.get_top_level_bindings()}
        is_star_import_removed = old.has_unknown_names and not new.has_unknown_names
        if affected := unchanged if is_star_import_removed else filter_by_names(rebound, unchanged):
            old, new = parse_versions(unchanged - affected)
    except _PARSE_ERRORS:
        try:
            old, new = parse_versions(set())
        except _PARSE_ERRORS:
            # The syntax check reports this error, unless it is valid syntax in the target's newer
            # Python.
            return []
    return sorted(_BindingComparison(old, new).iter_problems(), key=lambda problem: problem.line)


class _FileVersion:
    def __init__(self, path: str, data: bytes, stubbed_functions: set[bytes]) -> None:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse(stub_functions(stubbed_functions, data))
        self.lines = [line.decode(errors="replace") for line in data.splitlines()]
        self.flow = FlowAnalyzer(tree, path.rpartition("/")[0].replace("/", "."))
        self.has_unknown_names = self.flow.has_star_import or bool(_WRITES_GLOBALS.search(data))

    def get_top_level_bindings(self) -> set[tuple[str, int, frozenset[str | None]]]:
        """Return each top-level name with its binding count and its possible final origins."""
        module = self.flow.module
        return {
            (name, len(module.bindings[name]), frozenset(b.origin if b else None for b in reaching))
            for name, reaching in module.state.items()
        }

    def get_read_key(self, read: NameRead) -> tuple[str, str, str]:
        """Return a key that identifies `read` across versions, even if its line has moved."""
        return read.namespace.name, read.name, self.lines[read.line - 1].strip()


class _BindingComparison:
    def __init__(self, old: _FileVersion, new: _FileVersion) -> None:
        self._old, self._new = old, new
        self._old_reads: dict[tuple[str, str, str], list[ResolvedName]] = defaultdict(list)
        self._unbound_before: set[tuple[str, str, bool]] = set()
        """The original's unbound reads, each with whether an earlier iteration may bind it."""
        for read in old.flow.reads:
            resolved = old.flow.resolve_read(read)
            self._old_reads[old.get_read_key(read)].append(resolved)
            if _is_unbound(old, read, resolved):
                self._unbound_before.add(_get_unbound_key(read, resolved))
        self._added_lines = Counter(map(str.strip, new.lines)) - Counter(map(str.strip, old.lines))
        self._new_conditions = sorted(filter(self._is_added, new.flow.condition_lines))
        self._reads = [(read, new.flow.resolve_read(read)) for read in new.flow.reads]
        self._read_by_edits = {
            binding
            for read, resolved in self._reads
            if new.get_read_key(read) not in self._old_reads
            for binding in resolved.reaching
        }

    def iter_problems(self) -> Iterator[_BindingProblem]:
        for read, resolved in self._reads:
            old_reads = self._old_reads.get(self._new.get_read_key(read))
            if (
                resolved.reaching == UNBOUND
                and _get_unbound_key(read, resolved) in self._unbound_before
            ):
                continue
            if is_unbound := _is_unbound(self._new, read, resolved):
                problem = self._describe_unbound_read(read, resolved, was_bound=bool(old_reads))
            elif old_reads:
                problem = self._describe_rebinding(read, resolved, old_reads)
            else:
                problem = self._describe_shadowed_import(read, resolved)
            if problem:
                is_certain = is_unbound and resolved.owner not in read.loop_carried_lines
                yield _BindingProblem(
                    read.namespace.name, read.name, read.line, problem, is_certain
                )

    def _is_added(self, line: int) -> bool:
        return self._new.lines[line - 1].strip() in self._added_lines

    def _describe_unbound_read(
        self, read: NameRead, resolved: ResolvedName, *, was_bound: bool
    ) -> str:
        if resolved.owner in read.loop_carried_lines:
            # If the edit adds a condition, that condition may skip the read in the first iteration.
            index = bisect_left(self._new_conditions, read.loop_carried_lines[resolved.owner])
            if any(line <= read.line for line in self._new_conditions[index : index + 1]):
                return ""
        bindings = resolved.owner.bindings[read.name] if resolved.owner else []
        location_hint = f" (only at line {bindings[0].lines.start})" if bindings else ""
        if was_bound:
            return f"is still read, but no longer bound there{location_hint}"
        return f"is read, but not bound there{location_hint}"

    def _describe_rebinding(
        self, read: NameRead, resolved: ResolvedName, old_reads: list[ResolvedName]
    ) -> str:
        """Describe how the edits changed the binding of an existing read, or return ""."""
        bindings = sorted(filter(None, resolved.reaching), key=lambda binding: binding.lines.start)
        old_origins = {b.origin for old_read in old_reads for b in old_read.reaching if b}
        same_owner = [
            old_read
            for old_read in old_reads
            if _get_namespace_key(old_read.owner) == _get_namespace_key(resolved.owner)
        ]
        if not same_owner:
            if _get_namespace_depth(resolved.owner) < min(
                _get_namespace_depth(old_read.owner) for old_read in old_reads
            ):
                was_local = all(
                    old_read.owner and old_read.owner.kind == "function" for old_read in old_reads
                )
                is_builtin = not bindings and not self._new.has_unknown_names
                return (
                    "is still read, and now refers to the builtin"
                    if was_local and is_builtin
                    else ""
                )
            is_same_import = all(
                b and b.kind == "import" and b.origin in old_origins for b in resolved.reaching
            )
            is_first_binding = not old_origins and read.name not in _PREDEFINED_NAMES
            is_rewritten_loop = (
                resolved.owner is not None and resolved.owner.kind == "comprehension"
            )
            if is_same_import or is_first_binding or is_rewritten_loop or not bindings:
                return ""
            return _describe_shadowing(bindings[0])
        old_owner = same_owner[0].owner
        if not resolved.owner or not old_owner:
            return ""
        added_count = len(resolved.owner.bindings[read.name]) - len(old_owner.bindings[read.name])
        was_certain = all(None not in old_read.reaching for old_read in same_owner)
        if added_count < 0 and was_certain and None in resolved.reaching:
            return "is still read, but no longer bound on every path to this line"
        shadowing_bindings = (b for b in bindings if self._is_shadowing(b, read, old_origins))
        return next(map(_describe_shadowing, shadowing_bindings), "") if added_count > 0 else ""

    def _is_shadowing(self, binding: Binding, read: NameRead, old_origins: set[str]) -> bool:
        """Return whether the new `binding` accidentally shadows the name of `read`.

        An assignment is treated as an intentional change of the value.
        """
        if binding.kind == "assignment" or None in binding.replaces:
            return False
        if binding.kind == "import":
            return binding.origin not in old_origins
        if not self._is_added(binding.lines.start):
            return False
        # If the edit reads the old definition, it is wrapping that definition.
        if binding.kind == "definition":
            return self._read_by_edits.isdisjoint(binding.replaces)
        return read.line not in binding.lines

    def _describe_shadowed_import(self, read: NameRead, resolved: ResolvedName) -> str:
        """Describe the binding that shadows a new import at a new `read`, or return ""."""
        origins = {binding.origin for binding in resolved.reaching if binding}
        old_origins = {b.origin for b in self._old.flow.module.bindings.get(read.name, ())}
        for new_binding in self._new.flow.module.bindings.get(read.name, ()):
            is_hidden = new_binding.origin not in old_origins and new_binding.origin not in origins
            if (
                new_binding.kind == "import"
                and is_hidden
                and origins
                and new_binding not in self._read_by_edits
            ):
                shadowing_line = min(
                    binding.lines.start for binding in resolved.reaching if binding
                )
                return (
                    f"refers to the binding at line {shadowing_line}, not the new import of "
                    f"{new_binding.origin}"
                )
        return ""


def _is_unbound(version: _FileVersion, read: NameRead, resolved: ResolvedName) -> bool:
    if resolved.reaching != UNBOUND:
        return False
    if any(read.name in namespace.tested_names for namespace in read.namespace.iter_enclosing()):
        return False
    is_global = resolved.owner in (None, version.flow.module)
    return not (is_global and (read.name in _PREDEFINED_NAMES or version.has_unknown_names))


def _get_unbound_key(read: NameRead, resolved: ResolvedName) -> tuple[str, str, bool]:
    return read.namespace.name, read.name, resolved.owner in read.loop_carried_lines


def _describe_shadowing(binding: Binding) -> str:
    return (
        f"is read here, and the new binding at line {binding.lines.start} shadows its original "
        "binding"
    )


def _get_namespace_key(owner: Namespace | None) -> tuple[str, str] | None:
    return (owner.kind, owner.name) if owner else None


def _get_namespace_depth(owner: Namespace | None) -> int:
    return sum(1 for _ in owner.iter_enclosing()) if owner else 0
