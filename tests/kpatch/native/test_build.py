"""Tests for the selection, compilation and linking of units, on a small C++ project."""

import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest

from kpatch.api.host import Host
from kpatch.environment.architectures import Architectures
from kpatch.errors import KpatchError
from kpatch.native import build
from kpatch.native.symbols import read_dynamic_symbols
from kpatch.native.target.loader import read_manifest
from tests.kpatch.native.sample_project import SampleProject, edit_file

CHANGE_ALONE = edit_file("csrc/alone.cpp", "+ 100", "+ 200")
CHANGE_TOP = edit_file("csrc/top.cpp", "* 2", "* 3")
CHANGE_COUNT = edit_file("csrc/count.cpp", "(3)", "(4)")


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    return SampleProject(tmp_path_factory.mktemp("project"))


class Builder:
    def __init__(self, project, directory):
        self.project = project
        self.messages = []
        self.library_path = directory / "rebuilt.so"
        architectures = Architectures(("gfx942",))
        self.host = Host(
            Path(sys.executable), project.root, directory, architectures, self.messages.append
        )

    def build_library(self, changes, path_groups=()):
        self.messages.clear()
        return build.build_library(self.project.source_directory, changes, self.host, path_groups)

    def get_changed_results(self, changes):
        """Return the ops whose results differ once the rebuilt library is loaded."""
        self.library_path.write_bytes(self.build_library(changes))
        original_results, definition_count = self.project.run_ops()
        results, new_definition_count = self.project.run_ops(self.library_path)
        assert (results.keys(), new_definition_count) == (original_results.keys(), definition_count)
        assert read_dynamic_symbols(self.library_path, defined=True) == set()
        return dict(results.items() - original_results.items())

    def get_compiled_names(self):
        compiling = [text for text in self.messages if text.startswith("Compiling")]
        return sorted(Path(text.split()[1]).stem for text in compiling)


@pytest.fixture
def builder(project, tmp_path, monkeypatch):
    monkeypatch.setattr(build, "get_compile_commands", lambda *_: project.description)
    return Builder(project, tmp_path)


def test_registers_each_key_under_the_original_conditions(builder):
    assert builder.get_changed_results(CHANGE_ALONE) == {
        "_C::alone CPU": 210,
        "_C::alone CUDA": 210,
    }
    assert read_manifest(builder.library_path)["ops"] == [
        ["_C::alone", "CPU"],
        ["_C::alone", "CUDA"],
        ["_C::own", "CUDA"],
        ["_C::own_extra", "CUDA"],
    ]
    assert builder.get_compiled_names() == ["alone", "own", "torch_bindings"]


def test_rebuilds_indirect_callers(builder):
    results = builder.get_changed_results(edit_file("csrc/base.cpp", "x + 1", "x + 2"))
    assert results == {"_C::base CUDA": 3, "_C::middle CUDA": 4, "_C::top CUDA": 8}


def test_links_indirect_callees(builder):
    assert builder.get_changed_results(CHANGE_TOP) == {"_C::top CUDA": 9}
    units = read_manifest(builder.library_path)["units"]
    assert units == [f"csrc/{name}.cpp" for name in ("base", "middle", "top", "torch_bindings")]


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        (edit_file("csrc/shard.cuh", "40", "0"), 2),
        (
            edit_file(
                "csrc/shard1.cpp",
                "template int launch<1>();",
                "template <> int launch<1>() { return 2; }",
            ),
            84,
        ),
        (edit_file("csrc/shards.cpp", " * ", " + "), 83),
    ],
)
def test_follows_explicit_instantiations(builder, changes, expected):
    assert builder.get_changed_results(changes) == {"_C::shards CUDA": expected}


def test_header_in_two_libraries_with_the_same_symbols(builder):
    changes = edit_file("csrc/scale.h", "10", "20") | edit_file("csrc/base.cpp", "(1)", "(5)")
    changes |= edit_file("csrc/moe/sum.cpp", "9", "11")
    assert builder.get_changed_results(changes) == {
        "_C::alone CPU": 120,
        "_C::alone CUDA": 120,
        "_C::base CUDA": 6,
        "_moe_C::moe_size CompositeImplicitAutograd": 11,
        "_moe_C::moe_sum CUDA": 70,
    }
    manifest = read_manifest(builder.library_path)
    assert manifest["modules"] == ["vllm._C", "vllm._moe_C"]
    assert ["_moe_C::moe_size", "CompositeImplicitAutograd"] in manifest["ops"]


def test_unit_that_defines_and_registers_ops(builder):
    changes = edit_file(
        "csrc/own.cpp", "#include <library.h>", '#include <library.h>\n#include "new.h"'
    )
    changes["csrc/own.cpp"] = changes["csrc/own.cpp"].replace(b"5 +", b"kOffset +")
    changes["csrc/new.h"] = b"constexpr int kOffset = 1;\n"
    assert builder.get_changed_results(changes) == {"_C::own CUDA": 11, "_C::own_extra CUDA": 11}


def test_state_is_rebuilt_with_all_its_users(builder):
    changes = edit_file("csrc/counter.cpp", "+= x", "+= 2 * x")
    changes |= edit_file("csrc/ticket.h", "7", "70")
    assert builder.get_changed_results(changes) == {
        "_C::count CUDA": 6,
        "_C::read_count CUDA": 6,
        "_C::next_ticket CUDA": 71,
        "_C::ticket CUDA": 72,
    }


def test_constants_and_device_caches_are_not_shared_state(builder):
    changes = edit_file("csrc/cached.cpp", "get_limit()", "get_limit() + 1")
    assert builder.get_changed_results(changes) == {"_C::cached CUDA": 13}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            CHANGE_COUNT,
            "counter.cpp: the variable add_to_counter::total is shared with csrc/read_count",
        ),
        (
            edit_file("csrc/ticket.cpp", "return", "return 1 +"),
            "ticket.cpp: the variable take_ticket::last is shared with csrc/next_ticket.cpp",
        ),
        (edit_file("csrc/use_handle.cpp", "1", "2"), "a pointer to Communicator is shared"),
        (
            edit_file("csrc/tile.cpp", "8", "16"),
            "external.cpp: it uses get_tile from csrc/tile.cpp, but needs cutlass/cutlass.h",
        ),
        (
            edit_file("csrc/rocm/only.cpp", "1", "2"),
            "only.cpp: vLLM does not compile it for gfx942",
        ),
        (edit_file("csrc/alone.cpp", "300", "301;\n  //"), "alone.cpp: .* has no effect"),
        (
            edit_file("csrc/top.cpp", "middle()", "undeclared()"),
            "(?s)top.cpp: g.. exited.*undeclared",
        ),
        (
            edit_file(
                "csrc/top.cpp", "int top() { return", "int absent();\nint top() { return absent() +"
            ),
            "top.cpp: it uses absent, which no unit of its library defines",
        ),
        (
            edit_file("csrc/base.cpp", "helper(int x)", "helper(long x)"),
            "middle.cpp: it uses vllm::helper",
        ),
        (edit_file("csrc/base.cpp", "helper", "renamed"), "middle.cpp: it uses vllm::helper"),
    ],
)
def test_refuses(builder, changes, message):
    with pytest.raises(KpatchError, match=message):
        builder.build_library(changes)


def test_each_diff_must_take_effect(builder):
    changes = CHANGE_TOP | edit_file("csrc/alone.cpp", "300", "301")
    builder.build_library(changes)
    with pytest.raises(KpatchError, match=r"alone\.cpp: .* has no effect"):
        builder.build_library(changes, [[path] for path in changes])


def test_removed_condition_takes_effect(builder):
    changes = edit_file("csrc/alone.cpp", "#ifdef USE_ROCM", "#ifndef USE_ROCM")
    assert builder.get_changed_results(changes) == {"_C::alone CPU": 300, "_C::alone CUDA": 300}


def test_refuses_op_that_the_install_lacks(builder, tmp_path):
    builder.host = replace(builder.host, root=shutil.copytree(builder.host.root, tmp_path / "site"))
    library = builder.host.root / "vllm/_C.abi3.so"
    library.write_bytes(library.read_bytes().replace(b"top() -> int", b"top() -> str"))
    with pytest.raises(KpatchError, match=r"_C\.abi3\.so has no op _C::top with the same schema"):
        builder.build_library(CHANGE_TOP)
    library.unlink()
    with pytest.raises(KpatchError, match="has no library _C"):
        builder.build_library(CHANGE_TOP)


def test_caches_by_content(builder):
    library = builder.build_library(CHANGE_ALONE)
    assert builder.build_library(CHANGE_ALONE) == library
    assert builder.messages == []
    builder.build_library(edit_file("csrc/alone.cpp", "+ 100", "+ 201"))
    assert builder.get_compiled_names() == ["alone"]
    for entry in (*builder.host.cache.glob("objects/*"), *builder.host.cache.glob("libraries/*")):
        entry.write_bytes(entry.read_bytes()[:100])
    assert builder.build_library(CHANGE_ALONE) == library


def test_concurrent_builds_agree(builder):
    with ThreadPoolExecutor(3) as executor:
        assert len(set(executor.map(builder.build_library, [CHANGE_ALONE] * 3))) == 1
