"""Reaching-definitions analysis: find the bindings that can reach each read of a name.

Conditions are not evaluated, so a name counts as bound if any reachable branch binds it. Code under
`TYPE_CHECKING` or `__name__ == "__main__"` is skipped, because it does not run on import.
"""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

_Function = ast.FunctionDef | ast.AsyncFunctionDef
BindingKind = Literal["assignment", "import", "definition", "loop or with"]


@dataclass(eq=False)
class Binding:
    """One statement or expression that binds a name."""

    kind: BindingKind
    origin: str
    """The qualified name for an import. For other bindings, it is equal to `kind`."""
    lines: range
    replaces: ReachingBindings


ReachingBindings = frozenset[Binding | None]
"""The bindings that a name may have at one point in the code. None means unbound."""
UNBOUND: ReachingBindings = frozenset({None})
_State = dict[str, ReachingBindings]


@dataclass(eq=False)
class Namespace:
    """A Python scope, with the bindings of its local names."""

    kind: Literal["module", "class", "function", "comprehension"]
    name: str = ""
    parent: Namespace | None = None
    state: _State = field(default_factory=dict)
    """The bindings at the current statement. After the analysis, those at the end of the scope."""
    bindings: dict[str, list[Binding]] = field(default_factory=lambda: defaultdict(list))
    """All bindings of each local name."""
    declared: dict[str, str] = field(default_factory=dict)
    """The names that are declared `global` or `nonlocal` in this scope."""
    nonlocally_bound_names: set[str] = field(default_factory=set)
    tested_names: set[str] = field(default_factory=set)
    """The names whose existence the code tests, as in `"x" in locals()`."""

    def iter_enclosing(self) -> Iterator[Namespace]:
        namespace: Namespace | None = self
        while namespace:
            yield namespace
            namespace = namespace.parent


@dataclass(eq=False)
class NameRead:
    name: str
    line: int
    namespace: Namespace
    reaching: dict[Namespace, ReachingBindings]
    """The bindings of the name in each namespace that is executing at the time of the read."""
    loop_carried_lines: dict[Namespace, int] = field(default_factory=dict)
    """The line of a loop that binds the name after the read, before the next iteration."""


class ResolvedName(NamedTuple):
    owner: Namespace | None
    """The namespace that defines the name, or None if the file does not, as for a builtin."""
    reaching: ReachingBindings


@dataclass
class _Loop:
    breaks: list[_State] = field(default_factory=list)
    continues: list[_State] = field(default_factory=list)


class FlowAnalyzer(ast.NodeVisitor):
    """Analyzes the top level of a module, and then the body of each reachable function."""

    def __init__(self, tree: ast.Module, package: str) -> None:
        self.module = Namespace("module")
        self.reads: list[NameRead] = []
        self.condition_lines: list[int] = []
        self.has_star_import = False
        self._package = package
        self._namespace = self.module
        self._is_reachable = True
        self._evaluates_annotations = True
        self._catches_name_errors = False
        self._loops: list[_Loop] = []
        self._binding_log: list[tuple[Namespace, str, Binding]] = []
        self._deferred_functions: list[tuple[_Function | ast.Lambda, Namespace]] = []
        self._visit_all(tree.body)
        self._visit_deferred_functions()

    def _visit_deferred_functions(self) -> None:
        while self._deferred_functions:
            node, parent = self._deferred_functions.pop()
            name = parent.name if isinstance(node, ast.Lambda) else _qualify_name(parent, node.name)
            self._namespace, self._is_reachable = Namespace("function", name, parent), True
            for parameter in _get_parameters(node.args):
                self._bind_name(parameter.arg, node)
            self._visit_all([node.body] if isinstance(node, ast.Lambda) else node.body)
        for namespace, name, binding in self._binding_log:
            if name in namespace.declared and (owner := self._find_owner(namespace, name)):
                owner.bindings[name].append(binding)
                owner.nonlocally_bound_names.add(name)

    def resolve_read(self, read: NameRead) -> ResolvedName:
        """Return the namespace that owns the name of `read`, and the bindings that reach it."""
        name, owner = read.name, self._find_owner(read.namespace, read.name)
        if owner and owner.kind == "class" and read.reaching[owner] == UNBOUND:
            owner = self.module
        if owner is None or name not in owner.bindings:
            return ResolvedName(None, UNBOUND)
        if name in owner.nonlocally_bound_names:
            return ResolvedName(owner, frozenset(owner.bindings[name]))
        if owner in read.reaching:
            return ResolvedName(owner, read.reaching[owner])
        # A function body runs later: after the import, or at any point in the enclosing function.
        if owner is self.module:
            return ResolvedName(owner, owner.state.get(name, UNBOUND))
        return ResolvedName(owner, frozenset(owner.bindings[name]) or UNBOUND)

    def _find_owner(self, start: Namespace, name: str) -> Namespace | None:
        for namespace in start.iter_enclosing():
            if namespace.declared.get(name) == "global" or namespace is self.module:
                return self.module
            is_visible = namespace is start or namespace.kind != "class"
            if is_visible and name in namespace.bindings and name not in namespace.declared:
                return namespace
        return None

    # Names

    def visit_Name(self, node: ast.Name) -> None:
        if isinstance(node.ctx, ast.Store):
            self._bind_name(node.id, node)
            return
        self._record_read(node)
        if isinstance(node.ctx, ast.Del):
            self._unbind_name(node.id)

    def visit_Constant(self, node: ast.Constant) -> None:
        """Skip constants. The base class implementation also does nothing, but is slower."""

    def visit_Global(self, node: ast.Global) -> None:
        if self._namespace is not self.module:
            self._namespace.declared.update(dict.fromkeys(node.names, "global"))

    def visit_Nonlocal(self, node: ast.Nonlocal) -> None:
        self._namespace.declared.update(dict.fromkeys(node.names, "nonlocal"))

    def visit_Import(self, node: ast.Import) -> None:
        for alias in node.names:
            top_package = alias.name.partition(".")[0]
            self._bind_name(
                alias.asname or top_package,
                node,
                "import",
                alias.name if alias.asname else top_package,
            )

    def visit_ImportFrom(self, node: ast.ImportFrom) -> None:
        base = self._package.rsplit(".", node.level - 1)[0] if node.level else None
        for alias in node.names:
            origin = ".".join(filter(None, (base, node.module, alias.name)))
            if origin == "__future__.annotations":
                self._evaluates_annotations = False
            if alias.name == "*":
                self.has_star_import |= self._is_reachable
            else:
                self._bind_name(alias.asname or alias.name, node, "import", origin)

    def _record_read(self, node: ast.Name) -> None:
        if not self._is_reachable or self._catches_name_errors:
            return
        reaching = {}
        for namespace in self._namespace.iter_enclosing():
            reaching[namespace] = namespace.state.get(node.id, UNBOUND)
            if namespace.kind == "function":
                break
        self.reads.append(NameRead(node.id, node.lineno, self._namespace, reaching))

    def _bind_name(
        self,
        name: str,
        node: ast.stmt | ast.expr | ast.pattern | ast.excepthandler,
        kind: BindingKind = "assignment",
        origin: str = "",
        namespace: Namespace | None = None,
    ) -> None:
        namespace = namespace or self._namespace
        bindings = namespace.bindings[name]
        if self._is_reachable:
            lines = range(node.lineno, (node.end_lineno or node.lineno) + 1)
            binding = Binding(kind, origin or kind, lines, namespace.state.get(name, UNBOUND))
            bindings.append(binding)
            namespace.state[name] = frozenset({binding})
            self._binding_log.append((namespace, name, binding))

    def _unbind_name(self, name: str) -> None:
        self._namespace.bindings.setdefault(name, [])
        self._namespace.state.pop(name, None)

    def _bind_target(self, target: ast.expr | None, statement: ast.stmt) -> None:
        if isinstance(target, ast.Name):
            self._bind_name(target.id, statement, "loop or with")
        elif isinstance(target, (ast.Tuple, ast.List)):
            for element in target.elts:
                self._bind_target(element, statement)
        else:
            self._visit_all([target])

    # Nodes whose evaluation order differs from their order in the syntax tree

    def visit_Assign(self, node: ast.Assign) -> None:
        self._visit_all([node.value, *node.targets])

    def visit_AugAssign(self, node: ast.AugAssign) -> None:
        if isinstance(node.target, ast.Name):
            self._record_read(node.target)
        self._visit_all([node.value, node.target])

    def visit_AnnAssign(self, node: ast.AnnAssign) -> None:
        if node.value:
            self._visit_all([node.value, node.target])
        elif isinstance(node.target, ast.Name):
            self._namespace.bindings.setdefault(node.target.id, [])
        if self._evaluates_annotations and self._namespace.kind != "function":
            self.visit(node.annotation)

    def visit_NamedExpr(self, node: ast.NamedExpr) -> None:
        self.visit(node.value)
        owner = next(n for n in self._namespace.iter_enclosing() if n.kind != "comprehension")
        self._bind_name(node.target.id, node, namespace=owner)

    def visit_Dict(self, node: ast.Dict) -> None:
        self._visit_all(
            child for pair in zip(node.keys, node.values, strict=True) for child in pair
        )

    def visit_IfExp(self, node: ast.IfExp) -> None:
        self._visit_branches(node.test, [node.body], [node.orelse])

    def visit_BoolOp(self, node: ast.BoolOp) -> None:
        self.condition_lines.append(node.lineno)
        self.generic_visit(node)

    def visit_Compare(self, node: ast.Compare) -> None:
        match node:
            case ast.Compare(
                ast.Constant(str(name)),
                [ast.In() | ast.NotIn()],
                [ast.Call(ast.Name("locals" | "globals" | "vars" | "dir"))],
            ):
                self._namespace.tested_names.add(name)
        self.generic_visit(node)

    # New namespaces

    def visit_FunctionDef(self, node: _Function) -> None:
        self._visit_all([*node.decorator_list, *node.args.defaults, *node.args.kw_defaults])
        self._bind_type_parameters(node)
        if self._evaluates_annotations:
            self._visit_all(
                [*(parameter.annotation for parameter in _get_parameters(node.args)), node.returns]
            )
        self._defer_function(node)
        self._bind_name(node.name, node, "definition")

    visit_AsyncFunctionDef = visit_FunctionDef

    def visit_Lambda(self, node: ast.Lambda) -> None:
        self._visit_all([*node.args.defaults, *node.args.kw_defaults])
        self._defer_function(node)

    def visit_ClassDef(self, node: ast.ClassDef) -> None:
        self._bind_type_parameters(node)
        self._visit_all([*node.decorator_list, *node.bases, *node.keywords])
        outer = self._namespace
        self._namespace = Namespace("class", _qualify_name(outer, node.name), outer)
        self._visit_all(node.body)
        self._namespace = outer
        self._bind_name(node.name, node, "definition")

    def visit_TypeAlias(self, node: ast.stmt) -> None:
        """Visit only the name, because the value is evaluated lazily."""
        self.visit(next(ast.iter_child_nodes(node)))

    def _visit_comprehension(
        self, node: ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp
    ) -> None:
        outer, (first, *others) = self._namespace, node.generators
        self.visit(first.iter)
        self._namespace = Namespace("comprehension", outer.name, outer)
        self._visit_all([first.target, *first.ifs])
        for clause in others:
            self._visit_all([clause.iter, clause.target, *clause.ifs])
        self._visit_all([node.key, node.value] if isinstance(node, ast.DictComp) else [node.elt])
        self._namespace = outer

    visit_ListComp = visit_SetComp = visit_DictComp = visit_GeneratorExp = _visit_comprehension

    def _defer_function(self, node: _Function | ast.Lambda) -> None:
        if self._is_reachable:
            self._deferred_functions.append((node, self._namespace))

    def _bind_type_parameters(self, node: _Function | ast.ClassDef) -> None:
        """Bind type parameters in the enclosing scope, which is slightly wider than Python's."""
        owner = next(n for n in self._namespace.iter_enclosing() if n.kind != "class")
        for parameter in dict(ast.iter_fields(node)).get("type_params", ()):
            self._bind_name(parameter.name, node, namespace=owner)

    # Control flow

    def visit_If(self, node: ast.If) -> None:
        self._visit_branches(node.test, node.body, node.orelse)

    def visit_Return(self, node: ast.Return | ast.Raise) -> None:
        self.generic_visit(node)
        self._is_reachable = False

    visit_Raise = visit_Return

    def visit_Break(self, node: ast.Break | ast.Continue) -> None:
        if self._loops:
            loop = self._loops[-1]
            (loop.breaks if isinstance(node, ast.Break) else loop.continues).extend(
                self._get_current_states()
            )
        self._is_reachable = False

    visit_Continue = visit_Break

    def visit_For(self, node: ast.For | ast.AsyncFor) -> None:
        self.visit(node.iter)
        first_read, entry_states = len(self.reads), self._get_current_states()
        self._bind_target(node.target, node)
        self._visit_loop(node, first_read, entry_states)

    visit_AsyncFor = visit_For

    def visit_While(self, node: ast.While) -> None:
        first_read = len(self.reads)
        self.visit(node.test)
        self._visit_loop(
            node,
            first_read,
            [] if _evaluate_static_condition(node.test) else self._get_current_states(),
        )

    def visit_With(self, node: ast.With | ast.AsyncWith) -> None:
        for item in node.items:
            self.visit(item.context_expr)
            self._bind_target(item.optional_vars, node)
        if any("suppress" in ast.unparse(item.context_expr) for item in node.items):
            start, log_start = self._get_current_states(), len(self._binding_log)
            self._visit_all(node.body)
            self._continue_from_states(self._get_exception_states(start, log_start))
        else:
            self._visit_all(node.body)

    visit_AsyncWith = visit_With

    def visit_Try(self, node: ast.Try) -> None:
        start, log_start = self._get_current_states(), len(self._binding_log)
        caught_before = self._catches_name_errors
        self._catches_name_errors |= any(map(_is_name_error_handler, node.handlers))
        self._visit_all(node.body)
        self._catches_name_errors = caught_before
        after_error = self._get_exception_states(start, log_start)
        self._visit_all(node.orelse)
        exit_states = self._get_current_states()
        for handler in node.handlers:
            self._continue_from_states(after_error)
            self._visit_all([handler.type])
            if handler.name:
                self._bind_name(handler.name, handler)
            self._visit_all(handler.body)
            if handler.name:
                self._unbind_name(handler.name)
            exit_states += self._get_current_states()
        if node.finalbody:
            self._visit_finally(
                node.finalbody, self._get_exception_states(start, log_start), exit_states
            )
        self._continue_from_states(exit_states)

    def visit_TryStar(self, node: Any) -> None:
        self.visit_Try(node)

    def visit_Match(self, node: ast.Match) -> None:
        self.visit(node.subject)
        self.condition_lines.append(node.lineno)
        start, exit_states = self._get_current_states(), []
        for case in node.cases:
            self._continue_from_states(start)
            self._visit_all([case.pattern, case.guard, *case.body])
            exit_states += self._get_current_states()
        self._continue_from_states([*start, *exit_states])

    def visit_MatchAs(self, node: ast.MatchAs | ast.MatchStar | ast.MatchMapping) -> None:
        self.generic_visit(node)
        if name := node.rest if isinstance(node, ast.MatchMapping) else node.name:
            self._bind_name(name, node)

    visit_MatchStar = visit_MatchMapping = visit_MatchAs

    def _visit_branches(
        self, test: ast.expr, body: Iterable[ast.AST], orelse: Iterable[ast.AST]
    ) -> None:
        self.visit(test)
        self.condition_lines.append(test.lineno)
        value, start, exit_states = _evaluate_static_condition(test), self._get_current_states(), []
        for branch, is_skipped in ((body, value is False), (orelse, value is True)):
            self._continue_from_states([] if is_skipped else start)
            self._visit_all(branch)
            exit_states += self._get_current_states()
        self._continue_from_states(exit_states)

    def _visit_loop(
        self, node: ast.For | ast.AsyncFor | ast.While, first_read: int, skip_states: list[_State]
    ) -> None:
        """Visit the body and the `else` block of a loop.

        `skip_states` has the state if the body never runs. It is empty if only `break` ends the
        loop.
        """
        namespace, loop = self._namespace, _Loop()
        self._loops.append(loop)
        self._visit_all(node.body)
        self._loops.pop()
        iteration_states = [*self._get_current_states(), *loop.continues]
        loop_carried = _merge_states(iteration_states)
        for read in self.reads[first_read:]:
            if read.reaching.get(namespace) == UNBOUND and read.name in loop_carried:
                read.loop_carried_lines[namespace] = node.lineno
        self._continue_from_states([*skip_states, *iteration_states] if skip_states else [])
        self._visit_all(node.orelse)
        breaks = [{**loop_carried, **state} for state in loop.breaks]
        self._continue_from_states([*self._get_current_states(), *breaks])

    def _visit_finally(
        self, body: list[ast.stmt], start: list[_State], exit_states: list[_State]
    ) -> None:
        """Visit a `finally` block once, and add its bindings to each of `exit_states`.

        `start` has the state after an exception at any point in the `try` statement.
        """
        self._continue_from_states(start)
        self._visit_all(body)
        if not self._is_reachable:
            exit_states.clear()
            return
        before, after = start[0], self._namespace.state
        changed = {name: value for name, value in after.items() if before.get(name) != value}
        for state in exit_states:
            state.update(changed)
            for name in before.keys() - after.keys():
                state.pop(name, None)
        for loop in self._loops[-1:]:
            for state in (*loop.breaks, *loop.continues):
                state.update({name: changed[name] for name in changed.keys() - state.keys()})

    def _get_exception_states(self, start: list[_State], log_start: int) -> list[_State]:
        """Return the state after an exception at any point between `start` and here."""
        states = [dict(state) for state in start]
        for state in states:
            for namespace, name, binding in self._binding_log[log_start:]:
                if namespace is self._namespace:
                    state[name] = state.get(name, UNBOUND) | {binding}
        return states

    def _get_current_states(self) -> list[_State]:
        """Return a list with the current state, or an empty list if this code is unreachable."""
        return [dict(self._namespace.state)] if self._is_reachable else []

    def _continue_from_states(self, states: list[_State]) -> None:
        self._is_reachable = bool(states)
        if states:
            self._namespace.state = _merge_states(states)

    def _visit_all(self, nodes: Iterable[ast.AST | None]) -> None:
        for node in nodes:
            if node:
                self.visit(node)


def _merge_states(states: list[_State]) -> _State:
    merged = dict(states[0]) if states else {}
    for state in states[1:]:
        for name in {name for name, _ in merged.items() ^ state.items()}:
            merged[name] = merged.get(name, UNBOUND) | state.get(name, UNBOUND)
    return merged


def _evaluate_static_condition(test: ast.expr) -> bool | None:
    """Return the value of `test` at import time, or None if it is not statically known."""
    match test:
        case ast.Constant(value):
            return bool(value)
        case ast.Name("TYPE_CHECKING") | ast.Attribute(attr="TYPE_CHECKING"):
            return False
        case ast.Compare(ast.Name("__name__"), [ast.Eq()], [ast.Constant("__main__")]):
            return False
        case ast.UnaryOp(ast.Not(), operand):
            operand_value = _evaluate_static_condition(operand)
            return None if operand_value is None else not operand_value
        case ast.BoolOp(operator, operands):
            short_circuit_value = isinstance(operator, ast.Or)
            return (
                short_circuit_value
                if short_circuit_value in map(_evaluate_static_condition, operands)
                else None
            )
    return None


def _is_name_error_handler(handler: ast.ExceptHandler) -> bool:
    caught = ast.unparse(handler.type) if handler.type else ""
    return "NameError" in caught or "UnboundLocalError" in caught


def _get_parameters(arguments: ast.arguments) -> list[ast.arg]:
    starred = filter(None, (arguments.vararg, arguments.kwarg))
    return [*arguments.posonlyargs, *arguments.args, *arguments.kwonlyargs, *starred]


def _qualify_name(namespace: Namespace, name: str) -> str:
    return f"{namespace.name}.{name}" if namespace.name else name
