"""Tests for the plan of a rebuild, which needs no compiler."""

import pytest

from kpatch.native.analysis import plan_rebuild
from kpatch.native.configure import write_files
from kpatch.native.cpp import CppFile
from tests.kpatch.native.sample_project import CONTENTS, edit_file

pytestmark = pytest.mark.quick
BINDINGS = "csrc/torch_bindings.cpp"


@pytest.fixture(scope="module")
def source_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("source")
    write_files(directory, CONTENTS)
    return directory


def test_header_affects_its_includers_and_their_callers(source_directory):
    plan = plan_rebuild(source_directory, edit_file("csrc/scale.h", "10", "20"))
    assert plan.units == ("csrc/alone.cpp", "csrc/moe/sum.cpp")
    assert {"alone", "gated", "moe_size", "moe_sum", "own", "own_extra"} <= set(plan.ops)
    assert {"base", "count", "shards"}.isdisjoint(plan.ops)
    assert plan.refusals == {}


def test_recipe_depends_on_changes(source_directory):
    recipes = [
        plan_rebuild(source_directory, edit_file("csrc/scale.h", "10", factor)).recipe
        for factor in ("20", "20", "30")
    ]
    assert recipes[0] == recipes[1] != recipes[2]


def test_documentation_needs_no_build(source_directory):
    plan = plan_rebuild(source_directory, {"csrc/README.md": b"text"})
    assert (plan.sources, plan.refusals) == ((), {})


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"CMakeLists.txt": b""}, "build configuration"),
        ({"cmake/utils.cmake": b""}, "build configuration"),
        ({"rust/src/main.rs": b""}, "Rust"),
        ({"csrc/generate.py": b""}, "generates sources"),
        ({"csrc/cpu/cache.cpp": b""}, "CPU backend"),
        ({"csrc/unused.cpp": b""}, "no GPU library"),
        ({"csrc/unused.h": b""}, "no GPU library"),
        ({"csrc/new.cu": b""}, "a new translation unit"),
        ({"csrc/top.cpp": None}, "deleting a translation unit"),
        ({"csrc/scale.h": None}, "csrc/alone.cpp still includes it"),
        (edit_file("csrc/allocator.cpp", "0", "nullptr"), "Python extension module"),
        (edit_file("csrc/external.cpp", "return", "return 1 +"), "it needs cutlass/cutlass.h"),
        (edit_file("csrc/create_handle.cpp", "rank", "rank + 1"), "with csrc/use_handle.cpp"),
        (edit_file(BINDINGS, '"top()"', '"top(int x)"'), "registration of top"),
        (edit_file(BINDINGS, "&top", "&base"), "registration of top"),
        (edit_file(BINDINGS, "CPU", "Meta"), "registration of alone"),
        (edit_file(BINDINGS, "#ifdef", "#ifndef"), "registration of gated"),
        (edit_file("csrc/own.cpp", "-> int", "-> str"), "registration of own_extra"),
        (edit_file("csrc/top.cpp", "int top()", "long top()"), "signature of top"),
        (edit_file("csrc/ops.h", "top()", "top(int x)"), "signature of top"),
    ],
)
def test_refuses(source_directory, changes, reason):
    refusals = plan_rebuild(source_directory, changes).refusals
    assert refusals.keys() == changes.keys()
    assert reason in refusals[next(iter(changes))]


@pytest.mark.parametrize(
    "changes",
    [
        edit_file(BINDINGS, '"top()"\n " -> int");', '"top() -> int");  // A comment.'),
        edit_file("csrc/handle.h", "4", "5"),
        edit_file("csrc/top.cpp", "int top()", '// #include "cutlass/x.h"\nint top()'),
        edit_file("csrc/top.cpp", "int top()", "#if X\n#include <cute/x.h>\n#endif\nint top()"),
    ],
)
def test_accepts(source_directory, changes):
    assert plan_rebuild(source_directory, changes).refusals == {}


@pytest.mark.parametrize(
    "source",
    [
        "void f() { target(1); }",
        "void f() { dispatch(vllm::target); }",
        "#define CALL(x) \\\n  target(x)",
        "auto pointer = &target;",
        "void f(int x = target());",
        "static Registration registration(&target);",
        "struct A { A() : x(target()) {} int x; };",
        "A::A() : x{1}, y(target()) {}",
        "void f(Options options = {}) { target(); }",
        "case 1: return target(x);",
        "INSTANTIATE(target, 1)",
        "void f() { char quote = '\"'; int n = 1'000; target(\"}\"); }",
        "#if A\nvoid f(int) {\n#else\nvoid f() {\n#endif\n target(); }",
    ],
)
def test_outline_finds_use(source):
    assert "target" in CppFile(source.encode()).outline.uses


@pytest.mark.parametrize(
    "source",
    [
        "void target(int x);",
        "namespace vllm::moe { template <int N = 1> std::vector<int> target(); }",
        'extern "C" { void target(); }',
        "void f(bool target);",
        'void f() { x.target(); y->target(); puts("target()"); /* target() */ }',
    ],
)
def test_outline_ignores_non_use(source):
    assert "target" not in CppFile(source.encode()).outline.uses
