"""Tests of the dflash-draft-backend patch."""

import pytest

from kpatch.testing import plan
from tests.patches.harness import (
    EQUIVALENT_REWRITES,
    assert_drift,
    make_replacer,
    normalize_source,
    plan_modified_release,
    run_stock_and_patched,
)

PATCH = "dflash-draft-backend"
SELECTOR = "v1/attention/selector.py"
UNSUPPORTED_MESSAGE = "non-causal attention not supported"


@pytest.mark.long
def test_only_draft_requires_non_causal_backend(tmp_path):
    results = run_stock_and_patched(PATCH, "0.20.2", "select_backends.py", [SELECTOR], tmp_path)
    stock, patched = results["stock"], results["patched"]
    assert UNSUPPORTED_MESSAGE in stock.pop("target")
    assert patched.pop("target") == stock["target without DFlash"] == "TRITON_MLA"
    assert patched == stock
    assert patched["draft"] == "ROCM_ATTN"
    assert UNSUPPORTED_MESSAGE in patched["draft on a causal backend"]
    assert patched["EAGLE draft on a causal backend"] == "TRITON_ATTN"


@pytest.mark.parametrize(
    ("version", "status"),
    [
        ("0.11.0", "inapplicable"),
        ("0.19.1", "inapplicable"),
        ("0.20.0", "pending"),
        ("0.21.0", "upstream"),
        ("0.36.0", "upstream"),
    ],
)
def test_state(version, status):
    assert plan(PATCH, version).status == status


@pytest.mark.parametrize("transform", EQUIVALENT_REWRITES)
def test_ignores_formatting(transform, tmp_path):
    planned = plan_modified_release(PATCH, "0.20.2", SELECTOR, tmp_path, transform)
    assert normalize_source(planned.text(SELECTOR)) == normalize_source(
        plan(PATCH, "0.20.2").text(SELECTOR)
    )


@pytest.mark.parametrize("expression", ['method == "dflash"', "use_non_causal=use_non_causal"])
def test_upstream_when_mla_is_exempt(expression, tmp_path):
    transform = make_replacer(expression, f"{expression} and not use_mla")
    assert (
        plan_modified_release(PATCH, "0.20.2", SELECTOR, tmp_path, transform).status == "upstream"
    )


@pytest.mark.parametrize(
    ("transform", "fragments"),
    [
        (make_replacer("def get_attn_backend(", "def get_attn_backends("), ["get_attn_backends"]),
        (make_replacer('.method == "dflash"', ".is_parallel"), ["get_attn_backend", "is_parallel"]),
        (make_replacer("use_mla: bool = False,", "mla: bool = False,"), ["parameter use_mla"]),
        (make_replacer("    block_size = None\n", "    use_non_causal = False\n"), ["found 2"]),
    ],
)
def test_drift(transform, fragments, tmp_path):
    assert_drift(
        plan_modified_release(PATCH, "0.20.2", SELECTOR, tmp_path, transform), SELECTOR, *fragments
    )
