"""Setup for scripts that run in vLLM's interpreter. Import this module first.

It makes `patches` importable. The repository root is not added to `sys.path`, because transformers
would import its `kernels` directory.
"""

import atexit
import contextlib
import functools
import gc
import json
import os
import sys
import tempfile
import types
import warnings
from pathlib import Path

REPOSITORY = Path(__file__).parents[2]
_DEFAULT_GC_THRESHOLD = 700

os.environ.update(VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1", VLLM_HOST_IP="127.0.0.1")
os.environ.update(HF_HUB_OFFLINE="1", TOKENIZERS_PARALLELISM="false", OMP_NUM_THREADS="1")
os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
warnings.simplefilter("ignore")
sys.modules["patches"] = types.ModuleType("patches")
sys.modules["patches"].__path__ = [str(REPOSITORY / "patches")]
# Garbage collections that free nothing would take a fifth of vLLM's import time.
gc.set_threshold(1_000_000)


def restore_garbage_collection():
    """Restore a server's garbage collection settings, because benchmarks measure what follows."""
    gc.freeze()
    gc.set_threshold(_DEFAULT_GC_THRESHOLD)


def train_test_tokenizer():
    """Return a small tokenizer that is trained on the outputs in cases.jsonl."""
    from patches.kimi.checks.harness.model import train_small_tokenizer

    lines = (REPOSITORY / "tests/patches/kimi/cases.jsonl").read_bytes().splitlines()
    return train_small_tokenizer(str(json.loads(line)["output"]) for line in lines)


async def start_test_server(slow=True, tokenizer=None, model=None, k3=None, **options):
    """Start an in-process server for the model directory `model`, or for a new one.

    `tokenizer` is a directory with Moonshot's tokenizer. If `k3` is not None, the model is Kimi-K3,
    and `k3` has the options for its directory. `options` are passed to `start_server`.
    """
    from patches.kimi.checks.fake_tokenizer import k3_model
    from patches.kimi.checks.fake_tokenizer import model as k2_model
    from patches.kimi.checks.harness import k3_builders, server
    from patches.kimi.checks.harness.model import write_model

    directory = Path(tempfile.mkdtemp(dir=_get_temporary_directory()))
    if k3 is not None:
        model = model or k3_model.write_model(directory, tokenizer and Path(tokenizer), **k3)
        options = {"reasoning": k3_builders.PARSER, "tool": k3_builders.PARSER, **options}
        options["flags"] = [*k3_builders.FLAGS, *options.get("flags", ())]
    elif tokenizer:
        model = k2_model.write_model(directory, Path(tokenizer))
    model = model or write_model(directory, train_test_tokenizer(), slow=slow)
    components = await server.start_server(model, **options)
    restore_garbage_collection()
    return components


@functools.cache
def _get_temporary_directory():
    """Isolate vLLM until the process exits, and return the temporary directory."""
    from patches.kimi.checks.harness.server import isolate_vllm

    stack = contextlib.ExitStack()
    atexit.register(stack.close)
    return stack.enter_context(isolate_vllm())
