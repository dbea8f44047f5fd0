"""Test each edit of the patch API, with the source before and after the edit."""

import textwrap

import pytest

from kpatch.api.file_content import find_new_syntax_error
from tests.kpatch.api.editing import apply_edit, plan_edit

pytestmark = pytest.mark.quick


def add_keyword(module):
    module.calls("f").ensure_keyword("c", "3")


IDEMPOTENT_CASES = {
    "keyword-inline": (add_keyword, "f(a, b=2)\n", "f(a, b=2, c=3)\n"),
    "keyword-first": (add_keyword, "f()\n", "f(c=3)\n"),
    "keyword-generator": (add_keyword, "f(x for x in y)\n", "f((x for x in y), c=3)\n"),
    "keyword-nested": (add_keyword, "f(f(1))\n", "f(f(1, c=3), c=3)\n"),
    "keyword-separate-line": (
        add_keyword,
        "if x:\n    f(\n        a,\n        b=2,  # why\n    )\n",
        "if x:\n    f(\n        a,\n        b=2,  # why\n        c=3,\n    )\n",
    ),
    "keyword-hanging": (add_keyword, "f(a,\n  b=2)\n", "f(a,\n  b=2,\n  c=3)\n"),
    "keyword-shared-line": (add_keyword, "f(\n    a, b\n)\n", "f(\n    a, b, c=3\n)\n"),
    "set-keyword": (lambda m: m.call("f").set_keyword("a", "x"), "f(a=1, b=2)\n", "f(a=x, b=2)\n"),
    "field-before-defaults": (
        lambda m: m.cls("C").ensure_field("b: bool"),
        "class C:\n    a: int\n    z: int = 0\n",
        "class C:\n    a: int\n    b: bool\n    z: int = 0\n",
    ),
    "field-below-docstring": (
        lambda m: m.cls("C").ensure_field("b: int = 1"),
        'class C:\n    """Doc."""\n',
        'class C:\n    """Doc."""\n    b: int = 1\n',
    ),
    "method-in-tabs": (
        lambda m: m.cls("C").ensure_method("def g(self):\n    x = 1\n\n    return x"),
        "class C:\n\tdef f(self):\n\t\tpass\n",
        "class C:\n\tdef f(self):\n\t\tpass\n\n\tdef g(self):\n\t\tx = 1\n\n\t\treturn x\n",
    ),
    "decorator": (
        lambda m: m.function("f").ensure_decorator("@inner"),
        "@outer\ndef f(): ...\n",
        "@outer\n@inner\ndef f(): ...\n",
    ),
    "parameter": (
        lambda m: m.function("f").ensure_parameter("c: int = 3"),
        "def f(\n    a,\n    b=2,\n): ...\n",
        "def f(\n    a,\n    b=2,\n    c: int = 3,\n): ...\n",
    ),
    "import": (lambda m: m.ensure_import("import os"), "x = 1\n", "import os\nx = 1\n"),
    "future-import": (
        lambda m: m.ensure_import("from __future__ import annotations"),
        '"""Doc."""\nimport os\n',
        '"""Doc."""\nfrom __future__ import annotations\nimport os\n',
    ),
    "field-after-attribute-docstring": (
        lambda m: m.cls("C").ensure_field("b: int = 1"),
        'class C:\n    a: int\n    """Of a."""\n',
        'class C:\n    a: int\n    """Of a."""\n    b: int = 1\n',
    ),
    "set-keyword-to-a-shorter-call": (
        lambda m: m.call("f").set_keyword("a", "g()"),
        "f(a=g(1))\n",
        "f(a=g())\n",
    ),
    "text": (
        lambda m: m.replace_text("x = 1  # old\ny", "x = 2\ny"),
        "x = 1  # old\ny = 1\n",
        "x = 2\ny = 1\n",
    ),
    "new-text-contains-old-text": (
        lambda m: m.replace_text("x = 1\n", "x = 1\ny = 2\n"),
        "x = 1\n",
        "x = 1\ny = 2\n",
    ),
    "text-in-one-method": (
        lambda m: m.function("C.g").replace_text("        return 1\n", "        return 2\n"),
        "class C:\n    def f(self):\n        return 1\n    def g(self):\n        return 1\n",
        "class C:\n    def f(self):\n        return 1\n    def g(self):\n        return 2\n",
    ),
    "parameter-between-stars": (
        lambda m: m.function("f").ensure_parameter("c=3"),
        "def f(a, *rest, **more): ...\n",
        "def f(a, *rest, c=3, **more): ...\n",
    ),
}
EDIT_CASES = {
    "import-sorted": (
        lambda m: [m.ensure_import("from vllm.b import y") for _ in range(2)],
        "import os\n\nfrom vllm.a import x\nfrom vllm.c import z\n",
        "import os\n\nfrom vllm.a import x\nfrom vllm.b import y\nfrom vllm.c import z\n",
    ),
    "import-first-of-group": (
        lambda m: m.ensure_import("from vllm.a import x"),
        "import os\n\nfrom vllm.c import z\n",
        "import os\n\nfrom vllm.a import x\nfrom vllm.c import z\n",
    ),
    "import-below-docstring": (
        lambda m: m.ensure_import("import os"),
        '# Licence\n"""Doc."""\nx = 1\n',
        '# Licence\n"""Doc."""\nimport os\nx = 1\n',
    ),
    "append": (lambda m: m.append("y = 2"), "x = 1\n", "x = 1\n\n\ny = 2\n"),
    "prepend": (
        lambda m: m.function("f").prepend("go()"),
        'def f():\n    """Doc."""\n    return 1\n',
        'def f():\n    """Doc."""\n    go()\n    return 1\n',
    ),
    "insert-around": (
        lambda m: (
            m.statement("b = ...").insert_before("p()"),
            m.statement("b = 2").insert_after("q()"),
        ),
        "a = 1\n\n# why\nb: int = 2\n",
        "a = 1\n\np()\n# why\nb: int = 2\nq()\n",
    ),
    "replace-block": (
        lambda m: m.statement("if a:\n    ...\n    stop()").replace("go()"),
        "if a:\n    pass\n# why\nif (a):\n    x = 1\n    stop()\n",
        "if a:\n    pass\n# why\ngo()\n",
    ),
    "delete": (lambda m: m.statement("b()").delete(), "a()\n\n# why\nb()\nc()\n", "a()\n\nc()\n"),
    "delete-the-last-of-a-block": (
        lambda m: m.statement("b()").delete(),
        "if a:\n    b()\n",
        "if a:\n    pass\n",
    ),
    "delete-a-method": (
        lambda m: m.function("C.f").delete(),
        "class C:\n    @d\n    def f(): ...\n\n    def g(): ...\n",
        "class C:\n    def g(): ...\n",
    ),
    "move-into-a-block": (
        lambda m: m.statement("f(...)").move_after(m.statement("b()")),
        "if a:\n    b()\n\n# why\nf(\n    1,\n)\nc()\n",
        "if a:\n    b()\n    # why\n    f(\n        1,\n    )\n\nc()\n",
    ),
    "move-a-function-down": (
        lambda m: m.function("f").move_after(m.function("g")),
        "def f(): ...\n\n\ndef g(): ...\n",
        "def g(): ...\n\n\ndef f(): ...\n",
    ),
    "move-a-function-up": (
        lambda m: m.function("g").move_before(m.function("f")),
        "def f(): ...\n\n\ndef g(): ...\n",
        "def g(): ...\n\n\ndef f(): ...\n",
    ),
    "move-up": (
        lambda m: m.statement("b()").move_before(m.statement("a()")),
        "a()\nb()\n",
        "b()\na()\n",
    ),
    "containing-a-call": (
        lambda m: m.statement("if ...: ...", containing="stop()").insert_after("x()"),
        "if a:\n    if b:\n        stop()\nif c:\n    go()\n",
        "if a:\n    if b:\n        stop()\n    x()\nif c:\n    go()\n",
    ),
    "containing-a-statement": (
        lambda m: m.function("f", containing="return ...").prepend("x()"),
        "def f():\n    pass\ndef f():\n    return 1\n",
        "def f():\n    pass\ndef f():\n    x()\n    return 1\n",
    ),
    "replace-parenthesizes-assert-tuple": (
        lambda m: m.expression("a").replace("x, y"),
        "assert a\n",
        "assert (x, y)\n",
    ),
    "replace-adds-parentheses": (
        lambda m: m.expression("a").replace("x or y"),
        "a.a(a=1)\n",
        "(x or y).a(a=1)\n",
    ),
    "wrap-adds-parentheses": (
        lambda m: m.expression("a + b").wrap("{} * 2"),
        "x = a + b\n",
        "x = (a + b) * 2\n",
    ),
    "wrap-keeps-inner-edits": (
        lambda m: (m.call("f").wrap("g({})"), add_keyword(m), m.expression("'s'").replace("t")),
        'f("s")\n',
        "g(f(t, c=3))\n",
    ),
    "wrap-indents": (
        lambda m: m.call("f").wrap("g(\n    {},\n)"),
        "h(\n    f(\n        1,\n    ),\n)\n",
        "h(\n    g(\n        f(\n            1,\n        ),\n    ),\n)\n",
    ),
}


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("name", {**IDEMPOTENT_CASES, **EDIT_CASES})
def test_edit_produces_expected_source(name, newline):
    edit, before, after = {**IDEMPOTENT_CASES, **EDIT_CASES}[name]
    assert apply_edit(before.replace("\n", newline), edit) == after.replace("\n", newline)


@pytest.mark.parametrize("name", IDEMPOTENT_CASES)
def test_existing_edit_is_upstream(name):
    edit, _, after = IDEMPOTENT_CASES[name]
    assert plan_edit(after, edit).status == "upstream"


@pytest.mark.parametrize(
    ("pattern", "code", "is_match"),
    [
        ("f(a=1, b='x')", 'f(\n  b="x",  # why\n  c=3, a=(1),\n)', True),
        ("f(..., 2)", "f(g(1), 2, 3)", True),
        ("f(...)", "f()", True),
        ("... .f", "a.b.f(1)", True),
        ("f(a=...)", "f(b=1)", False),
        ("f(a=1)", "f(a=1.0)", False),
        ("f(1, 2)", "f(2, 1)", False),
        ("f(a)", "f(*a)", False),
        ("f", "x.f()", False),
        ("f", "'f()'  # f()", False),
    ],
)
def test_pattern_matches_syntax_tree(pattern, code, is_match):
    matches = []
    apply_edit(code + "\n", lambda module: matches.extend(module.find_calls(pattern)))
    assert len(matches) == is_match


SOURCE = textwrap.dedent("""\
    class Builder2:
        def build(self):
            make(1)
            make(2, **more)
""")


@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        (
            lambda m: m.cls("Builder"),
            "vllm/m.py: expected class Builder, found none; closest match: `Builder2`",
        ),
        (
            lambda m: m.cls("Builder2").function("build").call("make"),
            "m.py:2, in Builder2.build: expected one call `make`, found 2 (lines 3, 4)",
        ),
        (
            lambda m: m.calls("remake"),
            "expected a call `remake`, found none; closest match: `make`",
        ),
        (lambda m: m.calls("make").ensure_keyword("c", "3"), "m.py:4"),
        (lambda m: m.find_calls("gone").ensure_keyword("c", "3"), "matched nothing"),
        (lambda m: m.function("Builder.build"), "found none; closest match: `Builder2.build`"),
        (lambda m: m.function("Builder2.built"), "found none; closest match: `Builder2.build`"),
        (lambda m: m.call("make", containing="3"), "a call `make` containing `3`, found none"),
        (lambda m: m.replace_text("make(", "bake("), "'make(' once, found 2 (lines 3, 4)"),
        (lambda m: m.replace_text("make(11)", "bake()"), "closest line: 'make(1)'"),
        (lambda m: m.replace_text("make(1)\ngone()", "make(1)"), "found none"),
        (lambda m: m.replace_text("make(1)", "make(("), "would leave vllm/m.py broken"),
        (lambda m: m.append("return 1"), "would leave vllm/m.py broken"),
    ],
)
def test_drift_reports_location_and_reason(edit, reason):
    result = plan_edit(SOURCE, edit)
    assert result.status == "drift"
    assert reason in result.reason


DEEP_EXPRESSIONS = {
    "minuses": "-" * 50_000 + "1",
    "brackets": "(" * 9000 + ")" * 9000,
    "sum": "1+" * 9**5 + "1",
}


@pytest.mark.parametrize("kind", DEEP_EXPRESSIONS)
def test_rejects_deeply_nested_code(kind):
    code = f"x = {DEEP_EXPRESSIONS[kind]}\n"
    assert "does not parse" in plan_edit(code, lambda m: m.append("y = 1")).reason
    assert "broken" in plan_edit("x = 1\n", lambda m: m.replace_text("x = 1\n", code)).reason
    assert find_new_syntax_error("vllm/new.py", code.encode(), None)
    with pytest.raises(ValueError, match="nested"):
        apply_edit("", lambda m: m.append(code))
