"""Tests of the source edits that the aiter-causal patch makes."""

import ast
import re
import textwrap

import pytest

from kpatch.testing import plan
from tests.patches.aiter_causal.runner import BACKEND, PATCH
from tests.patches.harness import (
    EQUIVALENT_REWRITES,
    assert_drift,
    make_replacer,
    normalize_source,
    plan_modified_release,
)

FLAG = "causal=attn_metadata.causal,"
SLOT_MAPPING_LINE = "            slot_mapping=common_attn_metadata.slot_mapping,\n"
DISABLED_BRANCH = "if not (attn_metadata.causal or UNIFIED_TAKES_ANY_BATCH):"
NON_CAUSAL_BRANCH = "                if not attn_metadata.causal:\n"
GET_NAME_METHOD = "    @staticmethod\n    def get_name("

pass_flag_everywhere = make_replacer("causal=True,", FLAG)
add_field = make_replacer(
    "    v_scale: dict[str, torch.Tensor] | None\n", "    v_scale: dict\n    causal: bool\n"
)
add_argument = make_replacer(
    SLOT_MAPPING_LINE, SLOT_MAPPING_LINE + "            causal=common_attn_metadata.causal,\n"
)


def add_support_method(return_value):
    method = (
        "    @classmethod\n    def supports_non_causal(cls) -> bool:\n"
        f"        return {return_value}\n"
    )
    return make_replacer(GET_NAME_METHOD, f"{method}\n{GET_NAME_METHOD}")


@pytest.mark.parametrize(
    ("version", "status"),
    [("0.11.0", "inapplicable"), ("0.15.1", "pending"), ("0.20.2", "pending")],
)
def test_state(version, status):
    assert plan(PATCH, version).status == status


@pytest.fixture(scope="module")
def expected_lines():
    return normalize_source(plan(PATCH, "0.19.1").text(BACKEND))


@pytest.mark.parametrize("transform", EQUIVALENT_REWRITES)
def test_ignores_formatting(transform, expected_lines, tmp_path):
    planned = plan_modified_release(PATCH, "0.19.1", BACKEND, tmp_path, transform)
    assert normalize_source(planned.text(BACKEND)) == expected_lines


PARTIAL_FIXES = {
    "one argument": [
        make_replacer(
            SLOT_MAPPING_LINE,
            SLOT_MAPPING_LINE + "            causal=common_attn_metadata.causal,\n",
            1,
        )
    ],
    "constant arguments": [
        make_replacer(SLOT_MAPPING_LINE, SLOT_MAPPING_LINE + "            causal=True,\n")
    ],
    "one call": [make_replacer("causal=True,\n", FLAG + "\n", 1)],
    "every call": [add_argument, pass_flag_everywhere],
    "context chunks too": [pass_flag_everywhere, make_replacer("causal=False,", FLAG)],
    "never causal": [make_replacer("causal=True,", "causal=False,")],
}


@pytest.mark.parametrize("part", PARTIAL_FIXES)
def test_completes_partial_fix(part, expected_lines, tmp_path):
    planned = plan_modified_release(PATCH, "0.19.1", BACKEND, tmp_path, *PARTIAL_FIXES[part])
    assert normalize_source(planned.text(BACKEND)) == expected_lines


def test_keeps_existing_field_and_method(tmp_path):
    default = make_replacer("    causal: bool\n", "    causal: bool = True\n")
    planned = plan_modified_release(
        PATCH, "0.19.1", BACKEND, tmp_path, add_field, default, add_support_method(True)
    )
    text = planned.text(BACKEND)
    assert text.count("causal: bool") == text.count("def supports_non_causal") == 1
    assert text.count("causal=common_attn_metadata.causal") == 2


def test_fixes_renamed_scale_shape(tmp_path):
    planned = plan_modified_release(
        PATCH, "0.19.1", BACKEND, tmp_path, make_replacer("descale_shape", "size")
    )
    assert "query_start_loc[: num_decodes + 1].shape[0] - 1" in planned.text(BACKEND)


def test_declares_non_causal_support(expected_lines):
    assert expected_lines[
        expected_lines.index("    def supports_non_causal(cls) -> bool:") + 1
    ].endswith("True")


def test_allows_added_parameter(tmp_path):
    parameter = make_replacer(
        "def extend_forward(\n        self,", "def extend_forward(\n        self, tag,"
    )
    add_keyword = make_replacer("dropout_p=0.0,", "dropout_p=0.0, deterministic=True,")
    planned = plan_modified_release(PATCH, "0.19.1", BACKEND, tmp_path, parameter, add_keyword)
    assert planned.text(BACKEND).count(FLAG) == 3


def test_keeps_existing_non_causal_decode(tmp_path):
    existing_branch = "if not attn_metadata.causal:\n{0}    return self.draft_decode()\n{0}".format(
        " " * 20
    )
    transform = make_replacer(" unified_attention(\n", f" {existing_branch}unified_attention(\n", 1)
    text = plan_modified_release(PATCH, "0.19.1", BACKEND, tmp_path, transform).text(BACKEND)
    assert text.count("if not attn_metadata.causal:") == 1


extend_fix = make_replacer("\n            causal=True,", f"\n            {FLAG}")


def test_upstream_when_extend_and_fp8_are_fixed(tmp_path):
    fp8_fix = make_replacer("q_descale=None,", "q_descale=layer._q_scale,", 1)
    guard = make_replacer("if self.use_fp8_extend_query and", "if attn_metadata.causal and")
    planned = plan_modified_release(PATCH, "0.36.0", BACKEND, tmp_path, extend_fix, fp8_fix, guard)
    assert planned.status == "upstream"


@pytest.mark.parametrize("transform", [extend_fix, make_replacer("decode_query", "rows")])
def test_disables_unfixed_stock_decode(transform, tmp_path):
    text = plan_modified_release(PATCH, "0.24.0", BACKEND, tmp_path, transform).text(BACKEND)
    assert text.index(DISABLED_BRANCH) < text.index("query[:num_decode_tokens].reshape(")
    assert "select_unified_kernel(attn_metadata.causal, unified_attention)(" in text


DRIFTS = {
    "renamed class": (
        make_replacer("class AiterFlashAttentionImpl(", "class AiterAttentionImpl("),
        ["class AiterFlashAttentionImpl", "AiterAttentionImpl"],
    ),
    "two classes": (
        lambda text: text + "\n\nclass AiterFlashAttentionMetadata:\n    pass\n",
        ["class AiterFlashAttentionMetadata", "found 2"],
    ),
    "no extend call": (
        make_replacer(" out, lse = rocm_aiter_ops.flash_attn_varlen_func(", " out, lse = attend("),
        ["extend_forward", "new tokens"],
    ),
    "no decode call": (
        make_replacer(" unified_attention(\n", " attend(\n", 1),
        ["Impl", "multi-token"],
    ),
    "other keywords": (
        make_replacer(" k=key_cache,", " keys=key_cache,"),
        ["no `k`", "a new `keys`"],
    ),
    "unknown rule": (
        make_replacer("causal=True,\n", "causal=self.masked,\n", 1),
        ["causal=self.masked"],
    ),
    "renamed parameter": (
        make_replacer(
            "common_attn_metadata: CommonAttentionMetadata,", "common: CommonAttentionMetadata,"
        ),
        ["Builder.build", "common_attn_metadata"],
    ),
    "unknown offsets": (
        make_replacer("query_start_loc[:num_decodes],", "query_start_loc[:requests],"),
        ["cu_seqlens_q", "[:requests]"],
    ),
    "declared unsupported": (add_support_method(False), ["supports_non_causal", "return False"]),
}


@pytest.mark.parametrize("name", DRIFTS)
def test_drift(name, tmp_path):
    transform, fragments = DRIFTS[name]
    assert_drift(
        plan_modified_release(PATCH, "0.19.1", BACKEND, tmp_path, transform), BACKEND, *fragments
    )


NEWEST_DRIFTS = {
    "missing call": (
        make_replacer("= flash_attn_with_kvcache(", "= attend("),
        ["flash_attn_with_kvcache"],
    ),
    "a value for each head": (
        make_replacer(" sinks=self.sinks,", " bias=self.sinks,"),
        ["a new `bias`"],
    ),
    "hidden keywords": (make_replacer(" sinks=self.sinks,", " **self.more,"), ["a new `*`"]),
    "a tuned call": (
        make_replacer(" page_table=", " num_splits=2, page_table="),
        ["a new `num_splits`"],
    ),
    "a third kernel": (
        make_replacer(
            NON_CAUSAL_BRANCH,
            f"{NON_CAUSAL_BRANCH}{' ' * 20}if self.is_quick: return self.quickly()\n",
        ),
        ["a branch between only"],
    ),
    "another test": (
        make_replacer(NON_CAUSAL_BRANCH, NON_CAUSAL_BRANCH.replace("not", "self.is_draft or not")),
        ["self.is_draft"],
    ),
    "renamed flag": (make_replacer("attn_metadata.causal", "attn_metadata.masked"), ["masked"]),
    "renamed parameter": (
        lambda text: re.sub(r"\battn_metadata\b(?!\.causal)", "batch", text),
        ["parameter attn_metadata"],
    ),
}


@pytest.mark.parametrize("name", NEWEST_DRIFTS)
def test_drift_on_newest_release(name, tmp_path):
    transform, fragments = NEWEST_DRIFTS[name]
    assert_drift(
        plan_modified_release(PATCH, "0.36.0", BACKEND, tmp_path, transform), BACKEND, *fragments
    )


def test_missing_common_flag_is_drift(tmp_path):
    path, transform = (
        "v1/attention/backend.py",
        make_replacer("    causal: bool", "    masked: bool"),
    )
    assert_drift(
        plan_modified_release(PATCH, "0.19.1", path, tmp_path, transform), path, "`causal`"
    )


UNREFERENCED_MEMBERS = {
    *("scale", "sliding_window", "logits_soft_cap", "alibi_slopes", "sinks"),
    *("_k_scale", "_v_scale", "fp8_extend_query", "extend_workspace"),
    *("num_decodes", "num_decode_tokens", "decode_metadata", "max_query_len", "query_start_loc"),
    *("seq_lens", "max_seq_len", "block_table", "extend_forward", "extend_for_sliding_window"),
}
UNREFERENCED_NAMES_PATTERN = r"query|\w+DecodeMetadata|Aiter\w+MetadataBuilder"


def rename_members(text):
    """Rename the backend's members that the patch must not depend on. Keep AITER's keywords."""
    tree, members = ast.parse(text), []
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) != "common_attn_metadata":
            members.append((node, "attr"))
        elif isinstance(node, ast.Call) and ast.unparse(node.func).startswith("Aiter"):
            members += [(keyword, "arg") for keyword in node.keywords]
        elif isinstance(node, ast.ClassDef):
            members += [
                (child.target, "id") for child in node.body if isinstance(child, ast.AnnAssign)
            ]
            members += [
                (child, "name") for child in node.body if isinstance(child, ast.FunctionDef)
            ]
    assert {getattr(*member) for member in members} >= UNREFERENCED_MEMBERS
    for node, field_name in members:
        if (name := getattr(node, field_name)) in UNREFERENCED_MEMBERS:
            setattr(node, field_name, f"{name}2")
    return re.sub(rf"\b({UNREFERENCED_NAMES_PATTERN})\b", r"\g<1>2", ast.unparse(tree)) + "\n"


def test_allows_renamed_backend_class(tmp_path):
    transform = make_replacer("class AiterFlashAttentionBackend(", "class AiterBackend(")
    assert DISABLED_BRANCH in plan_modified_release(
        PATCH, "0.36.0", BACKEND, tmp_path, transform
    ).text(BACKEND)


@pytest.mark.parametrize("anchor", ["    def extend_forward(", "class AiterFlashAttentionImpl("])
def test_unknown_causal_kernel_is_drift(anchor, tmp_path):
    helper = "def attend(q):\n    return new_kernel(q, causal=True)\n\n"
    added = textwrap.indent(helper, "    " * anchor.startswith(" "))
    planned = plan_modified_release(
        PATCH, "0.36.0", BACKEND, tmp_path, make_replacer(anchor, added + anchor)
    )
    assert_drift(planned, BACKEND, "`causal=True`", "new_kernel")
