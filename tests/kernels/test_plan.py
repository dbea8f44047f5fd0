"""Tests of the `cache-kernels` plan for real releases and for edited copies of them."""

import ast
import json
import subprocess

import pytest

from kpatch import KpatchError
from kpatch.patches.cache_kernels.builder.scale_rules import infer_scale_rules
from kpatch.testing import plan
from tests.support import copy_release, replace_file, run_kpatch

WRAPPERS = "_custom_ops.py"
MLA_CALL = """\
    torch.ops._C_cache_ops.concat_and_cache_mla(
        kv_c, k_pe, kv_cache, slot_mapping, kv_cache_dtype, scale
    )
"""
MLA_SIGNATURE_END = "    scale: torch.Tensor,\n) -> None:\n"
ARGUMENTS = "kv_c, k_pe, kv_cache, slot_mapping, kv_cache_dtype, scale"


def get_early_return_conditions(planned):
    """Return the conditions under which the patched wrappers return before calling vLLM's op."""
    nodes = ast.walk(ast.parse(planned.text(WRAPPERS)))
    conditions = [ast.unparse(node.test) for node in nodes if isinstance(node, ast.If)]
    return sorted(condition for condition in conditions if "cache_ops." in condition)


def read_manifest(planned):
    return json.loads(planned.text("_kpatch/cache_ops/manifest.json"))


@pytest.fixture(scope="module")
def tree(tmp_path_factory):
    return copy_release("0.19.1", tmp_path_factory.mktemp("stock"))


@pytest.fixture
def plan_wrapper(tree):
    """A function that replaces the body of the MLA wrapper with `call`, and plans the patch."""
    path = tree / "vllm" / WRAPPERS
    stock_source = path.read_text()

    def plan_with_call(call, parameter=""):
        original = MLA_SIGNATURE_END + MLA_CALL
        assert stock_source.count(original) == 1
        replacement = MLA_SIGNATURE_END.replace(")", f"{parameter})") + call
        replace_file(path, stock_source.replace(original, replacement))
        return plan("cache-kernels", tree, arch=["host"])

    yield plan_with_call
    replace_file(path, stock_source)


@pytest.mark.parametrize(
    ("release", "pow2", "mxfp8", "endings"),
    [
        ("0.14.1", False, False, [""]),
        ("0.19.1", False, False, [""]),
        ("0.30.0", False, False, [""]),
        ("0.31.0", True, False, [""]),
        ("0.33.0", True, True, ["", ", skip_scale"]),
        ("0.36.0", True, True, [", skip_scale"]),
    ],
)
def test_scale_rules_per_release(release, pow2, mxfp8, endings):
    planned = plan("cache-kernels", release, arch=["gfx942"])
    assert planned.status == "pending"
    assert read_manifest(planned)["scale_rules"] == {"fp8_ds_mla": pow2, "mxfp8": mxfp8}
    assert get_early_return_conditions(planned) == [
        *(f"cache_ops.concat_and_cache_mla({ARGUMENTS}{ending})" for ending in endings),
        "cache_ops.indexer_k_quant_and_cache"
        "(k, kv_cache, slot_mapping, quant_block_size, kv_cache_dtype)",
    ]
    assert not [line for line in planned.diff.splitlines() if line[:1] == "-" and line[:3] != "---"]


@pytest.mark.parametrize(
    ("version", "grouped", "skip_scale", "expected"),
    [
        ("0.19.2rc1.dev7+gabc", False, False, (False, False)),
        ("0.30.0+rocm723", True, False, (False, False)),
        ("0.31.0.post1", True, False, (True, False)),
        ("0.30.1rc1.dev45+gabc", True, False, (None, None)),
        ("0.31.0rc2", True, False, (None, None)),
        ("unknown", True, False, (None, None)),
        ("0.35.1rc1.dev3", True, True, (True, None)),
        ("2.0.0", False, False, (None, None)),
        ("0.1.0", True, True, (None, False)),
    ],
)
def test_infers_scale_rules(version, grouped, skip_scale, expected):
    rules = infer_scale_rules(version, has_grouped_op=grouped, has_skip_scale=skip_scale)
    assert (rules["fp8_ds_mla"], rules["mxfp8"]) == expected


def test_older_releases_are_inapplicable():
    planned = plan("cache-kernels", "0.11.0", arch=["gfx942"])
    assert (planned.status, list(planned.files)) == ("inapplicable", [])
    assert "0.14.1" in planned.reason


def test_missing_architecture_hint(tree):
    planned = plan("cache-kernels", tree)
    assert planned.status == "inapplicable"
    assert "--arch" in planned.reason


@pytest.mark.parametrize("name", ["gfx90a", "gfx1100", "sm_70"])
def test_rejects_unsupported_architecture(tree, name):
    with pytest.raises(KpatchError, match=f"(?s)do not support {name}.*gfx942, gfx950"):
        plan("cache-kernels", tree, arch=["gfx942", name])


@pytest.mark.parametrize(
    ("variable", "value", "built", "unsupported"),
    [
        (
            "PYTORCH_ROCM_ARCH",
            "gfx90a;gfx942;gfx950;gfx1100",
            ["gfx942", "gfx950"],
            "gfx1100, gfx90a",
        ),
        ("TORCH_CUDA_ARCH_LIST", "7.0 8.9 9.0a 12.0+PTX", ["sm_120", "sm_89", "sm_90a"], "sm_70"),
        ("PYTORCH_ROCM_ARCH", "gfx90a", [], "gfx90a"),
    ],
)
def test_architectures_from_environment(tree, variable, value, built, unsupported):
    result = run_kpatch("status", "--path", tree, "--json", env={variable: value, "PATH": ""})
    (patch,) = (
        entry for entry in json.loads(result.stdout)["patches"] if entry["id"] == "cache-kernels"
    )
    libraries = [file.rpartition("/")[2][:-3] for file in patch["files"] if file.endswith(".so")]
    assert sorted(name for name in libraries if name[0] != "h") == built
    assert patch["status"] == ("pending" if built else "inapplicable")
    assert f"{unsupported} (from {variable})" in patch["reason"]


def test_planning_starts_no_process(tree, monkeypatch):
    monkeypatch.delattr(subprocess, "Popen")
    planned = plan("cache-kernels", tree, arch=["gfx942", "sm_90", "host"])
    assert sum("cache kernels compiled for" in line for line in planned.diff.splitlines()) == 4


def test_accepts_comments_and_keywords(plan_wrapper):
    planned = plan_wrapper(
        "    # Why.\n"
        "    torch.ops._C_cache_ops.concat_and_cache_mla(kv_c, k_pe,  # rows\n"
        "        scale=scale, kv_cache_dtype=kv_cache_dtype, slot_mapping=slot_mapping,\n"
        "        kv_cache=kv_cache)\n"
    )
    assert get_early_return_conditions(planned)[0] == f"cache_ops.concat_and_cache_mla({ARGUMENTS})"


@pytest.mark.parametrize(("default", "condition"), [("None", "is None"), ("0", "== 0")])
def test_new_argument_falls_back(plan_wrapper, default, condition):
    planned = plan_wrapper(MLA_CALL.replace("scale\n", "scale, shift\n"), f"    shift={default},\n")
    assert (
        f"shift {condition} and cache_ops.concat_and_cache_mla({ARGUMENTS})"
        in get_early_return_conditions(planned)
    )


@pytest.mark.parametrize(
    ("call", "parameter", "expected_reason"),
    [
        ("    pass\n", "", "found none"),
        (MLA_CALL + "    notify()\n", "", "more code after it"),
        (MLA_CALL + MLA_CALL, "", "more code after it"),
        (MLA_CALL.replace("scale\n", "scale, shift\n"), "    shift: int,\n", "found `shift`"),
        (MLA_CALL.replace("kv_c, k_pe", "k_pe, kv_c"), "", "found `k_pe`"),
        (MLA_CALL.replace("scale\n", "shift\n"), "    shift=0,\n", "found `shift`"),
        (MLA_CALL.replace(", scale", ""), "", "`scale`, found none"),
        (MLA_CALL.replace("scale\n", "*rest\n"), "", "found `*`"),
    ],
)
def test_changed_wrapper_is_drift(plan_wrapper, call, parameter, expected_reason):
    planned = plan_wrapper(call, parameter)
    assert planned.status == "drift"
    assert all(
        part in planned.reason for part in (WRAPPERS, "concat_and_cache_mla", expected_reason)
    )


def test_renamed_skip_scale_is_drift(tmp_path):
    wrappers = copy_release("0.36.0", tmp_path) / "vllm" / WRAPPERS
    replace_file(wrappers, wrappers.read_text().replace("skip_scale", "unscaled"))
    planned = plan("cache-kernels", tmp_path, arch=["host"])
    assert planned.status == "drift"
    assert "expected the parameter `skip_scale`" in planned.reason
