"""Test pairs of edits to the same code, and edits to statements that share a line."""

import ast
from itertools import product

import pytest

from kpatch import Drift
from tests.kpatch.api.editing import apply_edit

# Each edit inserts the identifier `x`, so that a lost edit is detected.
EDITS = {
    "import": lambda m, x: m.ensure_import(f"import {x}"),
    "append": lambda m, x: m.append(f"{x}()"),
    "field": lambda m, x: m.cls("C").ensure_field(f"{x}: int"),
    "default": lambda m, x: m.cls("C").ensure_field(f"{x}: int = 0"),
    "same-field": lambda m, x: m.cls("C").ensure_field(f"same: {x}"),
    "method": lambda m, x: m.cls("C").ensure_method(f"def {x}(self): ..."),
    "same-method": lambda m, x: m.cls("C").ensure_method(f"def same(self): {x}"),
    "class": lambda m, x: m.cls("C").replace(f"class C: {x}"),
    "prepend": lambda m, x: m.function("C.f").prepend(f"{x}()"),
    "decorator": lambda m, x: m.function("C.f").ensure_decorator(x),
    "parameter": lambda m, x: m.function("C.f").ensure_parameter(f"{x}=1"),
    "same-parameter": lambda m, x: m.function("C.f").ensure_parameter(f"same={x}"),
    "function": lambda m, x: m.function("C.f").replace(f"def f(self): {x}"),
    "above-function": lambda m, x: m.function("C.f").insert_before(f"{x} = 1"),
    "before": lambda m, x: m.statement("g(...)").insert_before(f"{x}()"),
    "after": lambda m, x: m.call("g").enclosing_statement.insert_after(f"{x}()"),
    "statement": lambda m, x: m.statement("g(...)").replace(f"{x}()\nmore()"),
    "call": lambda m, x: m.call("g").replace(f"{x}()"),
    "wrap": lambda m, x: m.call("g").wrap(f"{x}({{}})"),
    "callee": lambda m, x: m.call("g").callee.replace(x),
    "keyword": lambda m, x: m.call("g").ensure_keyword(x, "1"),
    "same-keyword": lambda m, x: m.call("g").ensure_keyword("same", x),
    "set-new": lambda m, x: m.call("g").set_keyword("same", x),
    "set-old": lambda m, x: m.call("g").set_keyword("k", x),
    "value": lambda m, x: m.expression("v").replace(x),
    "wrap-value": lambda m, x: m.expression("v").wrap(f"{{}} + {x}"),
    "text": lambda m, x: m.replace_text("k=v", f"k={x}"),
    "delete": lambda m, x: (m.statement("g(...)").delete(), m.append(x)),
    "move": lambda m, x: (m.statement("g(...)").move_after(m.statement("end()")), m.append(x)),
}
SOURCES = {
    "block": "class C:\n    def f(self):\n        g(k=v)\nend()\n",
    "one-line": "class C:\n    def f(self): g(k=v)\nend()\n",
    "semicolons": "class C:\n    def f(self):\n        'Doc.'; g(k=v); h()\nend()\n",
}
REPLACING_EDITS = {"class", "function", "statement", "call", "delete", "text", "set-old", "value"}


@pytest.mark.parametrize("source", SOURCES)
def test_edit_pair_applies_both_or_raises(source):
    for first, second in product(EDITS, repeat=2):
        try:
            code = apply_edit(
                SOURCES[source],
                lambda m: (EDITS[first](m, "_1"), EDITS[second](m, "_2")),  # noqa: B023
            )
        except ValueError:
            has_same_target = (
                {first, second} == {"same-keyword", "set-new"}
                or (first == second and first.startswith(("same", "set", "move", "callee")))
                or {first, second} == {"same-field", "same-method"}
            )
            assert has_same_target or REPLACING_EDITS & {first, second}, (first, second)
            continue
        compile(code, f"{first}, {second}", "exec")
        assert (code.count("_1"), code.count("_2")) == (1, 1), (first, second, code)
        if first == second and not first.startswith("wrap"):
            assert code.index("_1") < code.index("_2"), (first, code)
        if "delete" in (first, second):
            assert "k=" not in code, (first, second, code)
        elif "move" in (first, second) and "k=" in code:
            assert code.index("end()") < code.index("k="), (first, second, code)


def insert_before_call(m):
    m.call("g").enclosing_statement.insert_before("new()")


def insert_after_call(m):
    m.statement("g(x)").insert_after("new()")


def replace_call(m):
    m.call("g").enclosing_statement.replace("if y:\n    new()")


def delete_call(m):
    m.statement("g(x)").delete()


INLINE_CASES = [
    (insert_before_call, "if x: g(x)  # why\n", "if x:\n    new()\n    g(x)  # why\n"),
    (insert_after_call, "if x: g(x)\n", "if x:\n    g(x)\n    new()\n"),
    (replace_call, "while x: g(x)\n", "while x:\n    if y:\n        new()\n"),
    (delete_call, "if x: g(x)\nelse: h()\n", "if x:\n    pass\nelse: h()\n"),
    (insert_before_call, "if a: b\nelif x: g(x)\n", "if a: b\nelif x:\n    new()\n    g(x)\n"),
    (insert_before_call, "try: a\nexcept E: g(x)\n", "try: a\nexcept E:\n    new()\n    g(x)\n"),
    (
        insert_before_call,
        "match a:\n  case 1: g(x)\n",
        "match a:\n  case 1:\n    new()\n    g(x)\n",
    ),
    (
        insert_before_call,
        "def f():\n\twith a: g(x)\n",
        "def f():\n\twith a:\n\t\tnew()\n\t\tg(x)\n",
    ),
    (insert_before_call, "z\n\n# why\na; g(x); b\n", "z\n\n# why\na\nnew()\ng(x)\nb\n"),
    (insert_after_call, "for a in b: g(x); c\n", "for a in b:\n    g(x)\n    new()\n    c\n"),
    (replace_call, "a; g(x);\n", "a\nif y:\n    new()\n"),
    (delete_call, "a; g(x); b\n", "a\nb\n"),
    (insert_before_call, "if g(x): a\n", "new()\nif g(x): a\n"),
    (insert_before_call, "@d\n@g(x)\ndef f(): ...\n", "new()\n@d\n@g(x)\ndef f(): ...\n"),
    (lambda m: m.call("g").wrap("h({})"), "f = lambda: g(x)\n", "f = lambda: h(g(x))\n"),
    (lambda m: m.call("g").wrap("h({})"), "if x: g(x); b\n", "if x: h(g(x)); b\n"),
    (replace_call, "if a: b\nelif g(x): c\n", "if a: b\nelif y:\n    new()\n"),
    (
        lambda m: m.statement("g(x)").enclosing_statement.insert_after("new()"),
        "if x:\n    a; g(x)\n",
        "if x:\n    a; g(x)\nnew()\n",
    ),
    (
        lambda m: m.statement("g(x)").move_before(m.statement("b")),
        "if x: g(x); a\nif y: b\n",
        "if x:\n    a\nif y:\n    g(x)\n    b\n",
    ),
    (
        lambda m: [m.cls("C").ensure_field(field) for field in ("b: int = 1", "a: int")],
        "class C: 'Doc.'\n",
        "class C:\n    'Doc.'\n    a: int\n    b: int = 1\n",
    ),
    (
        lambda m: (m.function("f").prepend("new()"), m.statement("a").move_after(m.statement("b"))),
        "def f():\n    a\n    b\n",
        "def f():\n    new()\n    b\n    a\n",
    ),
    (
        lambda m: (m.append("x = 1"), m.ensure_import("import a"), m.ensure_import("import b")),
        "",
        "import a\nimport b\nx = 1\n",
    ),
    (
        lambda m: [m.expression("a").replace("b") for _ in range(2)],
        "f(a)\n",
        "f(b)\n",
    ),
]


@pytest.mark.parametrize(("edit", "source", "expected"), INLINE_CASES)
def test_edits_inline_statement(edit, source, expected):
    assert apply_edit(source, edit) == expected
    ast.parse(expected)


@pytest.mark.parametrize(
    ("edit", "source", "message"),
    [
        (insert_before_call, "f = lambda x: g(x)\n", "a lambda"),
        (insert_before_call, "try: a\nexcept g(x): b\n", "`except`"),
        (insert_before_call, "match a:\n  case x if g(x): b\n", "`case`"),
        (insert_before_call, "if a: b\nelif g(x): c\n", "`elif`"),
        (lambda m: m.statement("if x: ...").replace("c"), "if a: b\nelif x: c\n", "`elif`"),
        (lambda m: m.statement("if x: ...").delete(), "if a: b\nelif x: c\n", "`elif`"),
    ],
)
def test_invalid_insertion_point_drifts(edit, source, message):
    with pytest.raises(Drift, match=message):
        apply_edit(source, edit)


def move_cyclically(m):
    m.statement("import a").move_after(m.statement("g(...)"))
    m.statement("g(...)").move_after(m.statement("import a"))


@pytest.mark.parametrize(
    "edit",
    [
        move_cyclically,
        lambda m: m.statement("if x: ...").move_after(m.statement("g(...)")),
        lambda m: (m.ensure_import("import a"), m.statement("import a").delete()),
        lambda m: (m.ensure_import("from a import b"), m.ensure_import("from c import b")),
        lambda m: (m.call("g").set_keyword("k", "1"), m.call("g").set_keyword("k", "2")),
        lambda m: (m.call("g").replace("h()"), m.call("g").ensure_keyword("k", "1")),
        lambda m: (m.replace_text("g(k", "h(k"), m.replace_text("k=1", "k=2")),
        lambda m: m.call("g").wrap("h('{}')"),
        lambda m: m.ensure_import("import b; import c"),
    ],
)
def test_rejects_invalid_edits(edit):
    with pytest.raises(ValueError, match=r"\w"):
        apply_edit("import a\nif x:\n    g(k=1)\n", edit)
