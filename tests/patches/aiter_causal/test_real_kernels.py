"""Test the decode on AITER's real kernels, and check that the fake AITER behaves the same."""

import pytest

from tests.patches.aiter_causal.cases import DECODES, FP8_QUERY
from tests.patches.aiter_causal.runner import get_failures, run_backends

pytestmark = [pytest.mark.reference, pytest.mark.long, pytest.mark.first]
TAGS_WITH_BUGS = ("v0.1.10.post2", "v0.1.13.post1")
# The interpreter is slow, so stock vLLM runs only the cases that expose a bug in AITER.
BUG_CASES = {name: DECODES[name] for name in ("decode", "decode+fp8", "decode+graph")}
CORRECT, INCORRECT = "correct", "incorrect"


@pytest.mark.parametrize(
    ("version", "tag", "stock_decode"),
    [
        ("0.19.1", "v0.1.10.post2", None),
        ("0.22.1", "v0.1.13.post1", CORRECT),
        ("0.24.0", "v0.1.13.post1", INCORRECT),
        ("0.25.1", "v0.1.20.post1", CORRECT),
        ("0.36.0", "v0.1.31.post1", CORRECT),
        ("0.36.0", "v0.1.34", CORRECT),
    ],
)
def test_cache_layout(version, tag, stock_decode, reference, tmp_path):
    aiter_path = str(reference(f"aiter/{tag}", "aiter/ops/triton"))
    runs = {
        "patched": {"backend": "patched", "aiter": aiter_path, "cases": DECODES},
        "causal": {"backend": "patched", "aiter": aiter_path, "cases": BUG_CASES, "causal": True},
        "check": {"backend": "patched", "aiter": aiter_path, "check": True},
        "fake check": {"backend": "patched", "aiter": tag, "check": True},
    }
    if stock_decode:
        runs["stock"] = {"backend": "stock", "aiter": aiter_path, "cases": BUG_CASES}
        runs["fake"] = runs["stock"] | {"aiter": tag}
    results = run_backends(version, tmp_path, runs)

    assert get_failures(results["patched"]) == get_failures(results["causal"]) == {}
    assert results["check"].startswith("non-causal decodes equal torch's attention")
    assert ("as in stock vLLM" in results["check"]) == (tag not in TAGS_WITH_BUGS)
    assert ("bidirectional_query_block" in results["check"]) == (tag == "v0.1.34")
    assert results["fake check"] == results["check"]
    if stock_decode:
        assert results["stock"]["decode"] == stock_decode
        assert "Mixed FP8 and non-FP8" in results["stock"]["decode+fp8"]
        assert ("during capture" in results["stock"]["decode+graph"]) == (tag in TAGS_WITH_BUGS)
        summaries = [
            {name: outcome[:40] for name, outcome in results[run_name].items()}
            for run_name in ("stock", "fake")
        ]
        assert summaries[0] == summaries[1]


@pytest.mark.parametrize("tag", ["v0.1.31.post1", "v0.1.34"])
def test_fp8_query_extend(tag, reference, tmp_path):
    aiter_path = str(reference(f"aiter/{tag}", "aiter/ops/triton"))
    # The kernel also rounds its attention weights to FP8. That gives stock vLLM an error of up to
    # 0.1, while a wrong mask gives 0.34.
    cases = {name: case | {"tolerance": 0.12} for name, case in FP8_QUERY.items()}
    patched = {"backend": "patched", "aiter": aiter_path, "cases": cases}
    stock = patched | {"backend": "stock", "cases": {"extend": cases["extend, 4 heads"]}}
    runs = {"patched": patched, "stock": stock, "stock, causal": stock | {"causal": True}}
    assert run_backends("0.36.0", tmp_path, runs) == {
        "patched": dict.fromkeys(cases, CORRECT),
        "stock": {"extend": INCORRECT},
        "stock, causal": {"extend": CORRECT},
    }
