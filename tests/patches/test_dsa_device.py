"""Tests of the dsa-device patch."""

import pytest

from kpatch.testing import plan
from tests.patches.harness import (
    EQUIVALENT_REWRITES,
    assert_drift,
    make_replacer,
    plan_modified_release,
    run_stock_and_patched,
)

PATCH = "dsa-device"
MODEL, MTP = "model_executor/models/deepseek_v2.py", "model_executor/models/deepseek_mtp.py"


@pytest.mark.long
def test_buffers_use_platform_device(tmp_path):
    results = run_stock_and_patched(PATCH, "0.11.0", "dsa_buffers.py", [MODEL, MTP], tmp_path)
    for outcome in results["stock"].values():  # The result is "cuda" if there is a GPU.
        assert outcome == "cuda" or "NVIDIA" in outcome or "CUDA" in outcome
    assert results["patched"] == {"deepseek_v2": "meta", "deepseek_mtp": "meta"}


@pytest.mark.parametrize("version", ["0.11.2", "0.36.0"])
def test_upstream(version):
    assert plan(PATCH, version).status == "upstream"


@pytest.mark.parametrize("transform", EQUIVALENT_REWRITES)
def test_ignores_formatting(transform, tmp_path):
    text = plan_modified_release(PATCH, "0.11.0", MTP, tmp_path, transform).text(MTP)
    assert text.count("device=current_platform.device_type") == 1
    assert text.count("from vllm.platforms import current_platform") == 1


def test_completes_partial_fix(tmp_path):
    transform = make_replacer('device="cuda"', "device=current_platform.device_type")
    assert list(plan_modified_release(PATCH, "0.11.0", MODEL, tmp_path, transform).files) == [MTP]


@pytest.mark.parametrize(
    ("version", "transform", "fragments"),
    [
        (
            "0.11.0",
            make_replacer('"cuda"', '"cuda:0"'),
            ["DeepSeekMultiTokenPredictorLayer", "cuda:0"],
        ),
        (
            "0.11.0",
            make_replacer("= torch.empty(", "= allocate("),
            ["topk_indices_buffer = torch.empty"],
        ),
        ("0.11.0", make_replacer("buffer = None", "buffer = torch.empty(0)"), ["found 2"]),
        ("0.11.2", make_replacer("current_platform.device_type", '"cuda"'), ["self.device ="]),
    ],
)
def test_drift(version, transform, fragments, tmp_path):
    assert_drift(plan_modified_release(PATCH, version, MTP, tmp_path, transform), MTP, *fragments)
