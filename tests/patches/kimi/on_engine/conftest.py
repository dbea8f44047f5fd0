"""Servers with a real engine. Each takes 20 CPU seconds to start, so the tests share them."""

import os

import pytest

from tests.harness.real_engine import RealEngine
from tests.patches.kimi.on_engine.builders import patch_release

RELEASES = os.environ.get("KPATCH_ENGINE_RELEASES", "0.19.1 0.36.0").split()
FEW_BLOCKS = ("--block-size=16", "--num-gpu-blocks-override=560", "--max-model-len=8192")


@pytest.fixture(
    scope="package",
    params=[
        pytest.param(version, marks=pytest.mark.xdist_group(f"engine-{version}"))
        for version in RELEASES
    ],
)
def engine(request, tmp_path_factory):
    """A server with the cache kernels, draft tokens, async scheduling and a slow tokenizer.

    It sets KPATCH_STRICT_TOOLS=1, which is off by default, so that `auto` is constrained too.
    """
    version = request.param
    directory = tmp_path_factory.mktemp(f"engine-{version}")
    root = patch_release(version, directory, "kimi-strict-tools", "cache-kernels")
    options = {"drafts": 4, "slow": True, "writes_cache": True, "env": {"KPATCH_STRICT_TOOLS": "1"}}
    with RealEngine(version, root, "--async-scheduling", *FEW_BLOCKS, **options) as engine:
        yield engine
