"""Decode steps of vLLM's real engine under graph replay, with vLLM's and kpatch's kernels."""

import contextlib
import itertools
import json
import statistics

import pytest

pytestmark = [pytest.mark.gpu, pytest.mark.long, pytest.mark.xdist_group("gpu")]

KV_CACHE_DTYPES = ("auto", "fp8")
KERNEL_NAMES = {"stock": "vllm::concat_and_cache_mla", "patched": "kpatch::"}


@pytest.fixture(scope="module")
def results(installs, model_directory):
    """The output of decode_profile.py for each install and KV cache dtype."""
    engines = {}
    with contextlib.ExitStack() as stack:
        for name, dtype in itertools.product(installs, KV_CACHE_DTYPES):
            output_path = installs[name].directory / f"decode-{dtype}.json"
            arguments = ["tests.gpu.decode_profile", model_directory, dtype, output_path]
            context = installs[name].start_module(
                output_path.stem, *arguments, VLLM_ENABLE_V1_MULTIPROCESSING="0"
            )
            engines[name, dtype] = stack.enter_context(context), output_path
        for process, output_path in engines.values():
            process.wait_until(output_path.exists)
        for process, _ in engines.values():
            process.wait_for_success()
    return {key: json.loads(output_path.read_text()) for key, (_, output_path) in engines.items()}


def get_durations(profile, name_part=""):
    """Return the duration of each launch of a kernel whose name contains `name_part`."""
    kernels = profile["durations"].items()
    return [duration for name, durations in kernels if name_part in name for duration in durations]


@pytest.mark.parametrize("dtype", KV_CACHE_DTYPES)
def test_logprobs_are_identical(results, dtype):
    assert results["patched", dtype]["logprobs"] == results["stock", dtype]["logprobs"]


def test_logprobs_depend_on_cache_contents(results):
    assert results["patched", "fp8"]["logprobs"] != results["patched", "auto"]["logprobs"]


@pytest.mark.parametrize("name", KERNEL_NAMES)
@pytest.mark.parametrize("dtype", KV_CACHE_DTYPES)
def test_graph_replays_expected_kernel(results, model_directory, dtype, name):
    layer_count = json.loads((model_directory / "config.json").read_text())["num_hidden_layers"]
    for batch_size, profile in results[name, dtype]["profiles"].items():
        assert profile["replay_count"] > 0
        for install_name, kernel_name in KERNEL_NAMES.items():
            expected_count = layer_count * profile["replay_count"] if install_name == name else 0
            assert len(get_durations(profile, kernel_name)) == expected_count, kernel_name
        durations = get_durations(profile, KERNEL_NAMES[name])
        share = sum(durations) / sum(get_durations(profile))
        print(
            f"\n{name}, {dtype} cache, batch size {batch_size}: a cache write takes "
            f"{statistics.mean(durations):.2f} us, {share:.2%} of a decode step's GPU time",
            end="",
        )
