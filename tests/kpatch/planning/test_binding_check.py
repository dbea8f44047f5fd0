"""Test the detection of names that an edit leaves unbound or shadows.

Each case is a source file in which `+` marks an added line, and `-` marks a removed line.
"""

import re

import pytest

from kpatch.environment.wheels import fetch_release
from kpatch.planning import binding_check
from kpatch.planning.binding_check import find_binding_errors
from kpatch.testing import plan
from tests.kpatch.helpers import EDITED_PATH, make_append_diff, make_diff, run_cli, write_patches
from tests.support import copy_release, replace_file


def get_binding_errors(case):
    lines = case.split("\n")
    old, new = (
        "".join(
            f"{line.lstrip('+-')}\n" for line in lines if not line.startswith(excluded_prefix)
        ).encode()
        for excluded_prefix in "+-"
    )
    for version in (old, new):
        compile(version, "case", "exec")
    return "".join(text for _, text in find_binding_errors("vllm/sub/m.py", old, [new]))


UNBOUND_CASES = {
    "undefined": "def f():\n+ print(x)\n pass",
    "later": "def f():\n+ print(x)\n x = 1",
    "later-though-global": "x = 1\ndef f():\n+ print(x)\n x = 2",
    "later-in-a-loop": "def f(a):\n for _ in a:\n+  print(x)\n  x = 1",
    "before-loop-carried-binding": "def f(a):\n+ x()\n for i in a:\n  if i: x()\n  x = i",
    "later-at-the-top": "+print(x)\nx = 1",
    "self-reference": "def f():\n+ x = x + 1\n pass",
    "augmented": "def f():\n+ x += 1\n pass",
    "other-branch": "def f(a):\n if a:\n  x = 1\n else:\n+  print(x)\n  pass",
    "other-branch-in-a-loop": "def f(a):\n while a:\n  if a:\n   x = 1\n  else:\n+   x()\n   pass",
    "branch-that-returns": "def f(a):\n if a:\n  x = 1\n  return\n+ print(x)",
    "branch-that-raises": "def f(a):\n try: a()\n except OSError:\n  x = 1\n  raise\n+ print(x)",
    "branch-that-breaks": "def f(a):\n for _ in a:\n  if a:\n   x = 1\n   break\n+  print(x)",
    "other-case": "def f(a):\n match a:\n  case [x]: pass\n  case _:\n+   print(x)\n   pass",
    "comprehension": "def f(a):\n [x for x in a]\n+ print(x)",
    "inside-a-comprehension": "def f(a):\n+ [x for _ in a]\n x = 1",
    "lambda": "def f():\n lambda x: x\n+ print(x)",
    "other-function": "def g(x): pass\ndef f():\n+ print(x)\n pass",
    "inner-function": "def f():\n def g():\n  x = 1\n+ print(x)",
    "class-body": "class C:\n x = 1\n def f(self):\n+  print(x)\n  pass",
    "class-body-from-a-comprehension": "class C:\n x = 1\n+ y = [x for _ in ()]",
    "type-checking": "import typing\nif typing.TYPE_CHECKING:\n import x\n+def f(): x()",
    "type-checking-star": "from a import TYPE_CHECKING\nif TYPE_CHECKING:\n from a import *\n+x",
    "main": "if __name__ == '__main__':\n x = 1\n+def f(): x()",
    "annotation-only": "def f():\n x: int\n+ print(x)",
    "evaluated-annotation": "+def f(a: x): pass",
    "default": "-def f(x): pass\n+def f(x, y=x): pass",
    "decorator": "+@x\ndef f(): pass\ndef x(g): pass",
    "deleted": "def f(x):\n del x\n+ print(x)",
    "after-except": "def f(a):\n try: a()\n except OSError as x: pass\n+ print(x)",
    "global-never-set": "def f():\n global x\n+ print(x)",
    "f-string": "def f():\n+ print(f'{x}')\n pass",
    "global-becomes-local": "x = 1\ndef f():\n print(x)\n+ x = 2",
    "local-import-too-late": "import x\ndef f():\n x.a()\n+ import x",
    "deleted-by-except": "def f(a, x):\n+ try: a()\n+ except OSError as x: raise\n+ del x\n x()",
    "removed-local": "def f():\n- x = 1\n print(x)",
    "removed-parameter": "-def f(x):\n+def f():\n print(x)",
    "removed-import": "-import x\ndef untouched():\n x.a()",
    "removed-star-import": "-from a import *\ndef untouched():\n x.a()",
    "removed-global-setter": "-def g():\n- global x\n- x = 1\ndef untouched():\n x()",
    "removed-default": "def f(a):\n- x = None\n if a:\n  x = 1\n print(x)",
    "removed-unindented": "-import x\ndef f():\n s = [\n1]\n x()\ndef g():\n s = [\n1]\n s()",
    "after-unindented-string": "def f():\n s = '''\ndef g(): pass\n'''\n+ x(s)",
    "moved-below": "def f():\n- x = 1\n print(x)\n+ x = 1",
}
SHADOWED_CASES = {
    "global-by-a-local": "import x\ndef f():\n+ x = 1\n x.a()",
    "global-by-a-parameter": "import x\n-def f():\n+def f(x=1):\n x.a()",
    "global-in-a-closure": "import x\ndef f():\n+ x = 1\n def g():\n  x.a()",
    "global-by-an-import-in-a-branch": "import x\ndef f(a):\n+ if a: import x\n x.a()",
    "import-by-an-import": "from a import x\n+from b import x\ndef untouched():\n x()",
    "function-by-a-function": "def x(): pass\ndef untouched():\n x()\n+def x(): return 1",
    "local-by-a-loop": "def f(a):\n for x in a:\n+  for x in (1, 2): pass\n  print(x)",
    "parameter-by-a-with": "def f(a, x):\n+ with a as x: pass\n print(x)",
    "new-import-by-a-function": "+from b import x\ndef x(): pass\ndef f():\n+ x()\n pass",
    "new-import-by-a-local": "+from b import x\ndef f(x):\n+ x.hook()\n pass",
}
VALID_CASES = {
    "builtin": "+print(len, __file__, __name__)",
    "parameters": "def f(a, /, b, *c, d, **e):\n+ print(a, b, c, d, e)\n pass",
    "global-below": "def f():\n+ x()\n pass\ndef x(): pass",
    "closure-bound-below": "def f():\n def g():\n+  print(x)\n  pass\n x = 1",
    "one-branch": "def f(a):\n if a:\n  x = 1\n+ if a: print(x)",
    "after-a-loop": "def f(a):\n for x in a: pass\n+ print(x)",
    "after-a-break": "def f(a):\n while True:\n  if a:\n   x = 1\n   break\n+ print(x)",
    "guarded-next-iteration": "def f(a):\n for i in a:\n+  if i: print(x)\n  x = i",
    "existing-loop-carried-read": "def f(a):\n for i in a:\n  if i:\n   x()\n+   print(x)\n  x = i",
    "in-a-handler": "def f(a):\n try:\n  x = 1\n  return a()\n except OSError:\n+  x()\n  pass",
    "in-finally": "def f():\n try:\n  x = 1\n  return\n finally:\n+  print(x)\n  pass",
    "from-finally": "def f():\n while True:\n  try: break\n  finally: x = 1\n+ print(x)",
    "suppressed": "def f(a):\n if a:\n  with a.suppress(): return\n  x = 1\n+ print(x)",
    "walrus": "def f(a):\n [(x := i) for i in a]\n+ print(x, y if (y := a) else 0)",
    "capture": "def f(a):\n match a:\n  case {'k': [x, *y], **z}:\n+   x(y, z)\n   pass",
    "nonlocal": "def f():\n def g():\n  nonlocal x\n  x = 1\n g()\n+ x()\n x = 2",
    "global-set-elsewhere": "def g():\n global x\n x = 1\ndef f():\n+ print(x)\n pass",
    "class-reads-a-global": "x = 1\nclass C:\n+ x = x\n pass",
    "star-import": "from a import *\ndef f():\n+ x()\n pass",
    "globals": "globals().update(x=1)\n+print(x)",
    "else-of-type-checking": "import t\nif t.TYPE_CHECKING: import x\nelse: x = 1\n+print(x)",
    "under-type-checking": "import t\nif t.TYPE_CHECKING:\n import x\n+ y = x.a",
    "postponed-annotation": "from __future__ import annotations\n+def f(a: x) -> x: pass",
    "local-annotation": "def f():\n+ y: x = 1\n pass",
    "existence-tested": "+try: x\n+except NameError: pass\n+if 'y' in globals(): y()",
    "error-in-original": "def f():\n x()\n+ print(1)",
    "new-value": "def f(x):\n+ x = 5\n print(x)",
    "same-import-again": "from vllm.sub.a import x\ndef f():\n+ from .a import x\n x()",
    "submodule-import": "import x\n+import x.y\nx.a()",
    "import-hoisted": "+import x\ndef f():\n- import x\n x.a()",
    "import-changed": "-from a import x\n+from b import x\nx()",
    "fallback-import": "+try:\n+ from b import x\n+except ImportError:\n+ from a import x\n"
    "-from a import x\nx()",
    "type-only-import-made-real": "import t\n+from b import x\nif t.TYPE_CHECKING: import x\n+x()",
    "wrapped-function": "def x(): pass\ndef f(): x()\n+old = x\n+def x(): return old()",
    "overload": "import t\n+@t.overload\n+def x(a: int): ...\ndef x(a): pass\ndef f(): x()",
    "loop-made-a-comprehension": "def f(a):\n- for x in a: (\n+ [\n  x\n- )\n+ for x in a]",
    "loop-changed": "def f(a):\n- for x in a:\n+ for x in sorted(a):\n  print(x)",
    "removed-with-its-reads": "-import x\n-x.a()",
}


@pytest.mark.parametrize("case", UNBOUND_CASES)
def test_detects_unbound_name(case):
    assert re.search(
        r"^vllm/sub/m.py:\d+.*: `x` is .*(not|no longer) bound",
        get_binding_errors(UNBOUND_CASES[case]),
    )


@pytest.mark.parametrize("case", SHADOWED_CASES)
def test_detects_shadowed_name(case):
    assert re.search(r"`x` .*binding at line \d", get_binding_errors(SHADOWED_CASES[case]))


def test_detects_changed_builtin_shadowing():
    assert "`open`" in get_binding_errors("+from a import open\ndef untouched():\n open()")
    assert "`id` is still read, and now refers to the builtin" in get_binding_errors(
        "def f():\n- id = 1\n id + 1"
    )


@pytest.mark.parametrize("case", VALID_CASES)
def test_accepts_valid_edit(case):
    assert get_binding_errors(VALID_CASES[case]) == ""


def test_attributes_errors_with_one_comparison(monkeypatch):
    versions = [b"import a\ndef f(): a()\n"]
    for step in range(200):
        line = b"late()\n" if step == 70 else b"v%d = 1\n" % step
        versions.append(
            (versions[-1] + line).replace(b"import a\n", b"" if step == 9 else b"import a\n")
        )
    compared, compare = [], binding_check._compare_versions
    monkeypatch.setattr(
        binding_check, "_compare_versions", lambda *args: compared.append(1) or compare(*args)
    )
    errors = find_binding_errors("vllm/m.py", versions[0], versions[1:])
    assert [(step, re.findall("`(.*?)`", text)) for step, text in errors] == [
        (9, ["a"]),
        (70, ["late"]),
    ]
    assert len(compared) == 1


def test_accepts_binding_from_later_step():
    assert find_binding_errors("vllm/m.py", b"", [b"x()\n", b"import x\nx()\n"]) == []


@pytest.mark.parametrize("path", ["v1/core/sched/scheduler.py", "config/model.py", "envs.py"])
def test_accepts_changes_between_releases(path):
    old, new = ((fetch_release(r) / "vllm" / path).read_bytes() for r in ("0.34.0", "0.35.0"))
    assert find_binding_errors(f"vllm/{path}", old, [new]) == []
    assert find_binding_errors(f"vllm/{path}", None, [new]) == []


CHAT_SERVING_PATH = "vllm/entrypoints/openai/chat_completion/serving.py"


@pytest.mark.parametrize("release", ["0.19.1", "0.36.0"])
def test_renamed_stream_loop_variable_drifts(release, tmp_path):
    """Rename `output` only in the streaming loop. The next function still binds that name."""
    root = copy_release(release, tmp_path)
    text = (root / CHAT_SERVING_PATH).read_text()
    start = text.index("for output in res.outputs:")
    end = text.index("async def chat_completion_full_generator")
    replace_file(
        root / CHAT_SERVING_PATH,
        text[:start] + re.sub(r"\boutput\b", "out", text[start:end]) + text[end:],
    )
    planned = plan("kimi-parsers", root)
    assert planned.status == "drift"
    assert "chat_completion_stream_generator" in planned.reason
    assert release == "0.19.1" or "expected the name `output`" in planned.reason


@pytest.mark.parametrize("code", ["missing()", "def f():\n    missing()\n    missing = 1"])
@pytest.mark.parametrize("kind", ["mine.py", "mine.patch", "mine.toml"])
def test_certain_name_error_drifts(minimal_install, tmp_path, kind, code):
    text = {
        "mine.py": f"def edit(tree):\n    tree.module({EDITED_PATH!r}).append({code!r})\n",
        "mine.patch": make_append_diff(EDITED_PATH, code),
        "mine.toml": '[[add]]\npath = "vllm/new.py"\nwith = "_new.py"\n',
    }[kind]
    options = ["--path", minimal_install, *write_patches(tmp_path / "a", {kind: text})]
    replace_file(tmp_path / "a/_new.py", code)
    assert "`missing` is read, but not bound" in run_cli("apply", *options, expect=1).stderr
    assert not (minimal_install / "vllm/_kpatch").exists()


def test_possibly_unbound_name_in_diff_warns(minimal_install, tmp_path):
    before = "def f(a):\n    x = None\n    if a:\n        x = 1\n    return x\n"
    after = before.replace("    x = None\n", "")
    replace_file(minimal_install / "vllm/f.py", before)
    options = write_patches(tmp_path / "a", {"mine.patch": make_diff("f.py", before, after)})
    assert (
        "no longer bound on every path"
        in run_cli("apply", "--path", minimal_install, *options).stderr
    )
    assert (minimal_install / "vllm/f.py").read_text() == after
