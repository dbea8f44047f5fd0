"""Compare vLLM's backend with torch's attention, using the fake AITER."""

import pytest

from tests.patches.aiter_causal.cases import ALIBI, CASES, FP8_QUERY, KVCACHE_CASES
from tests.patches.aiter_causal.runner import BACKEND, get_failures, run_backends
from tests.patches.aiter_causal.test_edits import (
    add_argument,
    add_field,
    pass_flag_everywhere,
    rename_members,
)
from tests.patches.harness import read_source

# One release for each cache layout, with the AITER that its image pins.
PINNED_AITER = {"0.19.1": "v0.1.10.post2", "0.24.0": "v0.1.13.post1", "0.36.0": "v0.1.31.post1"}
# One AITER for each set of kernels that the patch can select.
OLD_AITER, IMAGE_AITER, NEWEST_AITER = AITER_TAGS = "v0.1.13.post1", "v0.1.31.post1", "v0.1.34"
LOG_PREFIX = "kpatch: non-causal draft attention uses AITER's "
KVCACHE = "flash_attn_with_kvcache, as in stock vLLM"
GROUPED = "unified_attention with grouped queries, because "
BIDIRECTIONAL = "unified_attention with bidirectional_query_block, because "
STRIDE_BUG = f"{GROUPED}this AITER's flash_attn_with_kvcache ignores the stride between pages"
MOVED_LAUNCHER = "aiter.moved:attention_forward_decode_triton_impl"
# Each value is the AITER tag, the launcher's path if it is simulated, the case and the selection.
SELECTIONS = {
    "old": (OLD_AITER, None, "decode", STRIDE_BUG),
    "old, moved": (OLD_AITER, MOVED_LAUNCHER, "decode", STRIDE_BUG),
    "fixed": ("v0.1.20.post1", None, "decode", KVCACHE),
    "image": (IMAGE_AITER, None, "decode", KVCACHE),
    "image, fp8": (IMAGE_AITER, None, "decode+fp8", f"{GROUPED}the KV cache is FP8"),
    "newest": (NEWEST_AITER, None, "decode", KVCACHE),
    "newest, moved": (NEWEST_AITER, MOVED_LAUNCHER, "decode", KVCACHE),
    "newest, renamed": (NEWEST_AITER, "aiter.moved:launch_decode", "decode", KVCACHE),
    "newest, block window": (
        NEWEST_AITER,
        None,
        "decode+fp8+block-window",
        f"{BIDIRECTIONAL}the KV cache is FP8",
    ),
    "newest, narrow window": (
        NEWEST_AITER,
        None,
        "decode+fp8+narrow-window",
        f"{GROUPED}the KV cache is FP8",
    ),
}
pytestmark = pytest.mark.xdist_group("aiter")


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    def run_release(version):
        stock = {"backend": "stock", "aiter": PINNED_AITER[version]}
        patched = stock | {"backend": "patched"}
        runs = {
            "stock": stock | {"cases": CASES},
            "stock, causal": stock | {"cases": CASES, "causal": True},
            "patched, causal": patched | {"cases": CASES, "causal": True},
            **{f"patched, {tag}": patched | {"cases": CASES, "aiter": tag} for tag in AITER_TAGS},
            "alibi": patched | {"cases": ALIBI},
            "check": patched | {"check": True},
            "check, stock": stock | {"check": True},
            "check, no scales": patched | {"check": True, "fault": "no scales", "aiter": OLD_AITER},
        }
        other_backends = {}
        if version == "0.19.1":
            other_backends["flag_everywhere"] = pass_flag_everywhere(
                add_argument(add_field(read_source(version, BACKEND)))
            )
            runs["flag_everywhere"] = stock | {"backend": "flag_everywhere", "cases": CASES}
        if version == "0.36.0":
            for name, backend in {"patched": patched, "stock": stock}.items():
                runs[f"fp8 query, {name}"] = backend | {"cases": FP8_QUERY}
                runs[f"fp8 query, {name}, causal"] = backend | {"cases": FP8_QUERY, "causal": True}
                runs[f"calls, {name}"] = backend | {"cases": KVCACHE_CASES}
            runs["fp8 query, newest"] = patched | {"cases": FP8_QUERY, "aiter": NEWEST_AITER}
            for name, (tag, launcher, case_name, _) in SELECTIONS.items():
                cases = dict.fromkeys(("first step", "second step"), CASES[case_name])
                options = {"aiter": tag, "launcher": launcher, "cases": cases, "log": True}
                runs[f"log, {name}"] = patched | options
        return run_backends(version, tmp_path_factory.mktemp("aiter"), runs, **other_backends)

    class LazyResults(dict):
        def __missing__(self, version):
            return self.setdefault(version, run_release(version))

    return LazyResults()


@pytest.mark.parametrize("aiter", AITER_TAGS)
@pytest.mark.parametrize("version", PINNED_AITER)
def test_patched_matches_torch_attention(results, version, aiter):
    outcomes = results[version][f"patched, {aiter}"]
    # Before 0.34.0 vLLM counts a sink once for each chunk of context, causal or not.
    assert set(get_failures(outcomes)) == ({"extend+sinks"} if version == "0.24.0" else set())
    assert outcomes["decode+fp8"] == outcomes["decode+graph"] == "correct"


@pytest.mark.parametrize("version", PINNED_AITER)
def test_causal_batches_do_not_regress(results, version):
    stock, patched = (
        get_failures(results[version][f"{backend}, causal"]) for backend in ("stock", "patched")
    )
    assert set(patched) == ({"extend+sinks"} if version == "0.24.0" else set()) <= set(stock)


def test_fp8_query_extend_uses_causal_flag(results):
    for run in ("patched", "newest", "patched, causal", "stock, causal"):
        assert set(results["0.36.0"][f"fp8 query, {run}"].values()) == {"correct"}
    assert results["0.36.0"]["fp8 query, stock"]["extend, 4 heads"] == "incorrect"


def test_kvcache_calls_match_stock(results):
    stock, patched = (results["0.36.0"][f"calls, {name}"] for name in ("stock", "patched"))
    assert [len(calls) for calls in stock.values()] == [1] * len(KVCACHE_CASES)
    assert patched == stock


@pytest.mark.parametrize("name", SELECTIONS)
def test_logs_selected_kernel_once(results, name):
    assert results["0.36.0"][f"log, {name}"] == [LOG_PREFIX + SELECTIONS[name][-1]]


def test_check_names_kernels(results):
    assert results["0.36.0"]["check"].endswith(
        f"with equal lengths ({KVCACHE}), unequal lengths ({GROUPED}the query lengths differ), "
        f"an FP8 cache ({GROUPED}the KV cache is FP8)"
    )


def test_renamed_members_give_correct_results(tmp_path):
    names = {"scale_names": ["_k_scale2", "_v_scale2"]}
    cases = {name: case | names for name, case in (CASES | FP8_QUERY).items()}
    del cases["decode+drafting"]  # This release has no such builder method.
    new = {"backend": "patched", "aiter": IMAGE_AITER, "cases": cases}
    runs = {"new": new, "old": new | {"aiter": OLD_AITER}, "causal": new | {"causal": True}}
    results = run_backends(
        "0.36.0", tmp_path, runs | {"check": new | {"check": True}}, rename_members
    )
    for run in runs:
        assert results[run] == dict.fromkeys(cases, "correct")
    assert results["check"].startswith("SkipTest: kpatch's own harness does not work")


@pytest.mark.long
def test_stock_0_19_1_ignores_causal_flag(results):
    for path in ("prefill", "extend"):
        assert results["0.19.1"]["stock, causal"][path] == "correct"
        assert results["0.19.1"]["stock"][path] == "incorrect"
    assert results["0.19.1"]["stock"]["decode"] != "correct"


@pytest.mark.long
def test_passing_flag_everywhere_fails(results):
    assert "causal only" in results["0.19.1"]["flag_everywhere"]["decode"]
    assert results["0.19.1"]["flag_everywhere"]["extend+window"] == "incorrect"


@pytest.mark.long
def test_stock_0_24_0_decode_bugs(results):
    stock = results["0.24.0"]["stock"]
    assert stock["decode"] == "incorrect"
    assert "during capture" in stock["decode+graph"]
    assert "Mixed FP8 and non-FP8" in stock["decode+fp8"]


def test_stock_0_36_0_passes_only_basic_cases(results):
    stock = results["0.36.0"]["stock"]
    assert {stock[name] for name in ("prefill", "decode", "decode+graph")} == {"correct"}
    for name in ("extend", "mixed", "prefill+window", "decode+window", "decode+sinks"):
        assert stock[name] == "incorrect"
    assert "Mixed FP8 and non-FP8" in stock["decode+fp8"]


@pytest.mark.parametrize("version", PINNED_AITER)
def test_rejects_alibi(results, version):
    assert "no non-causal decode with ALiBi" in results[version]["alibi"]["alibi"]


@pytest.mark.parametrize("version", PINNED_AITER)
def test_check_passes_only_when_patched(results, version):
    assert results[version]["check"].startswith("non-causal decodes equal torch's attention")
    assert "Error: " in results[version]["check, stock"]
    assert "with an FP8 cache differs from torch's" in results[version]["check, no scales"]
