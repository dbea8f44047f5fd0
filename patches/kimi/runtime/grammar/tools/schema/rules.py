"""The rules of one grammar, built on demand so that a schema may refer to itself.

A terminal, named `T1`, is a regular expression that llguidance's lexer runs. A rule, named `r1`,
is run by its parser. Text from a schema is written only as code points, so it cannot be syntax.
"""

import functools
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

import llguidance

AddCost = Callable[[int], None]
"""A callback that counts cost, in units of about 0.1 µs, and raises to stop the conversion."""

# Whitespace is limited. Otherwise a model whose preferred token is masked could generate whitespace
# without end.
_PREAMBLE = r"""%llguidance {"no_forcing": true}
SPACE: /[ \t\r\n]{0,100}/
BLANK: /[ \t\r\n]{1,100}/
COMMA: SPACE "," SPACE
COLON: SPACE ":" SPACE
OPEN_OBJECT: "{" SPACE
CLOSE_OBJECT: SPACE "}"
OPEN_ARRAY: "[" SPACE
CLOSE_ARRAY: SPACE "]"
QUOTE: "\""
"""
_MAX_RULE_DEPTH = 400  # Each nested rule uses 3 kB of a native stack that may have only 2 MB.
_MATCH_TEST_COST = 20_000
_TERMINAL_NAME = re.compile(r"\bT\d+")
_RULE_NAME = re.compile(r"\br\d+")


class Alternative(NamedTuple):
    """One alternative for a value."""

    text: str
    dependencies: tuple[str, ...] = ()
    """The value rules that must be satisfiable for this alternative to be completed."""


class RuleSet:
    """Collects the terminals and the rules of one grammar, and renders them as Lark."""

    def __init__(self, add_cost: AddCost) -> None:
        self.add_cost = add_cost
        self._names: dict[Hashable, str] = {}
        self._terminals: dict[str, str] = {}
        self._terminal_bodies: dict[str, str] = {}
        self._bodies: dict[str, str] = {}
        self._alternatives: dict[str, list[Alternative]] = {}
        self._fallbacks: dict[str, Callable[[], str]] = {}
        self._unbuilt: list[tuple[str, Callable[[], Iterable[Alternative]]]] = []

    def add_terminal(self, body: str) -> str:
        """Return the name of the terminal for `body`, and add the terminal if it is new."""
        if body not in self._terminals:
            self.add_cost(len(body))
            self._terminals[body] = name = f"T{len(self._terminals)}"
            self._terminal_bodies[name] = body
        return self._terminals[body]

    def get_rule_name(self, key: Hashable) -> str:
        return self._names.setdefault(key, f"r{len(self._names)}")

    def define_rule(
        self, name: str, alternatives: Iterable[str], *, has_parameter: bool = False
    ) -> str:
        body = "\n  | ".join(alternatives)
        self.add_cost(len(body))
        self._bodies[name] = f"{name}{'::_' * has_parameter}: {body}\n"
        return name

    def add_value_rule(
        self,
        key: Hashable,
        build: Callable[[], Iterable[Alternative]],
        get_fallback: Callable[[], str],
    ) -> str:
        """Return the name of the rule for `key`. `build` is called later, and only once.

        `get_fallback` returns the rule that replaces it if none of its alternatives can be
        completed.
        """
        if key not in self._names:
            name = self.get_rule_name(key)
            self._unbuilt.append((name, build))
            self._fallbacks[name] = get_fallback
        return self._names[key]

    def render_grammar(self, start: str) -> tuple[str, bool]:
        """Return the grammar, and whether an unsatisfiable value had to be relaxed."""
        # A model that starts an alternative which cannot be completed could never end the call.
        values = self._build_pending_rules()
        satisfiable = satisfiable_after_fallback = _find_satisfiable_rules(values)
        fallbacks = {name: self._fallbacks[name]() for name in values if name not in satisfiable}
        if fallbacks:
            values = {
                name: alternatives or [Alternative(fallbacks[name])]
                for name, alternatives in self._build_pending_rules().items()
            }
            satisfiable, satisfiable_after_fallback = (
                _find_satisfiable_rules(self._alternatives),
                _find_satisfiable_rules(values),
            )
        # Visit the rules depth first, as llguidance does on the native stack.
        visited: dict[str, None] = {}
        path = [iter(_RULE_NAME.findall(start))]
        while path:
            name = next((rule for rule in path[-1] if rule not in visited), "")
            if not name:
                path.pop()
                continue
            if name in values:
                usable = satisfiable if name in satisfiable else satisfiable_after_fallback
                texts = [
                    alternative.text
                    for alternative in values[name]
                    if usable.issuperset(alternative.dependencies)
                ]
                if not (texts or visited):  # relax the properties of the root object instead
                    texts = [alternative.text for alternative in values[name]]
                self.define_rule(name, dict.fromkeys(texts or [fallbacks[name]]))
            visited[name] = None
            path.append(iter(_RULE_NAME.findall(self._bodies[name])))
            if len(path) > _MAX_RULE_DEPTH:
                raise ValueError("its grammar is too deep")
        bodies = [self._bodies[name] for name in visited]
        is_relaxed = not visited.keys().isdisjoint(fallbacks)
        return self._format_grammar(start, bodies, self._terminal_bodies), is_relaxed

    def can_match(self, terminal: str) -> bool:
        """Return whether any string matches `terminal`, an intersection, by running llguidance."""
        reachable: dict[str, str] = {}
        pending = [terminal]
        while pending:
            if (name := pending.pop()) not in reachable:
                reachable[name] = self._terminal_bodies[name]
                pending += _TERMINAL_NAME.findall(reachable[name])
        grammar = self._format_grammar(terminal, [], reachable)
        self.add_cost(len(grammar) + _MATCH_TEST_COST)
        limits = build_parser_limits(grammar)
        matcher = llguidance.LLMatcher(_get_byte_tokenizer(), grammar, log_level=0, limits=limits)
        return bool(matcher.validate_tokens(list(b'"')))

    def _format_grammar(
        self, start: str, bodies: list[str], terminal_bodies: dict[str, str]
    ) -> str:
        terminals = (f"{name}: {body}\n" for name, body in terminal_bodies.items())
        return "".join([_PREAMBLE, f"start: {start}\n", *bodies, *terminals])

    def _build_pending_rules(self) -> dict[str, list[Alternative]]:
        while self._unbuilt:
            name, build = self._unbuilt.pop()
            self._alternatives[name] = list(build())
        return self._alternatives


def build_parser_limits(grammar: str) -> Any:
    """Return limits that stop a step, or the build of a small grammar, after about 0.1 seconds."""
    return llguidance.LLParserLimits(
        initial_lexer_fuel=200_000 + 20 * len(grammar),
        step_lexer_fuel=700_000,
        step_max_items=500_000,
        max_items_in_row=50_000,
        max_lexer_states=100_000,
        precompute_large_lexemes=False,
        verbose_errors=False,
    )


def join_alternatives(alternatives: Iterable[str]) -> str:
    return f"({' | '.join(alternatives)})"


@functools.cache
def _get_byte_tokenizer() -> Any:
    return llguidance.LLTokenizer("byte", slices=[])


def _find_satisfiable_rules(values: dict[str, list[Alternative]]) -> set[str]:
    """Return the names of the rules that have at least one alternative which can be completed."""
    dependents: dict[str, list[tuple[str, set[str]]]] = defaultdict(list)
    satisfiable = []
    for name, alternatives in values.items():
        for alternative in alternatives:
            unresolved = set(alternative.dependencies)
            for value in unresolved:
                dependents[value].append((name, unresolved))
            if not unresolved:
                satisfiable.append(name)
    for value in satisfiable:
        for name, unresolved in dependents.pop(value, ()):
            unresolved.remove(value)
            if not unresolved:
                satisfiable.append(name)
    return set(satisfiable)
