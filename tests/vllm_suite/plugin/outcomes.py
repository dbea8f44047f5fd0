"""A pytest plugin for vLLM's test suite, which skips slow tests and writes the outcomes to JSON."""

import copy
import gc
import json
import os
import random
import re
from collections import defaultdict
from pathlib import Path

import pytest

OUTCOMES = {}
_MAX_CASES_PER_TEST = 8
_MISSING_DOWNLOAD_PATTERN = re.compile(
    "offline.mode|HF_HUB_OFFLINE|internet connection|cohere.melody"
)
gc.set_threshold(300_000)


@pytest.fixture(autouse=True, scope="session")
def skipped_server_tests():
    from tests.utils import RemoteVLLMServer

    RemoteVLLMServer.__init__ = lambda *_, **__: pytest.skip("needs a GPU")


@pytest.fixture(autouse=True, scope="session")
def shared_tokenizers():
    """Disable the tokenizer copy that each renderer makes, which takes a third of the run time."""
    import tokenizers
    import transformers

    tokenizers.Tokenizer.__deepcopy__ = lambda tokenizer, _: tokenizer
    transformers.PreTrainedTokenizerBase.__deepcopy__ = lambda tokenizer, _: copy.copy(tokenizer)


@pytest.fixture(autouse=True, scope="session")
def default_model_and_device():
    """Use GPT-2 and the CPU, because many tests need vLLM's default model and a platform."""
    from vllm.config import ModelConfig
    from vllm.platforms import current_platform

    type(current_platform).device_type = "cpu"
    original_init = ModelConfig.__init__
    ModelConfig.__init__ = lambda config, model="gpt2", **kwargs: original_init(
        config, model, **kwargs
    )


@pytest.fixture(autouse=True, scope="session")
def in_process_model_inspection():
    """Inspect model classes in this process. vLLM's subprocess imports torch and vLLM again."""
    from vllm.model_executor.models import registry

    registry._run_in_subprocess = lambda function: function()


@pytest.fixture(autouse=True)
def skipped_unrelated_grammars(request, monkeypatch):
    """Skip tests that compile other models' grammars. They take minutes and use no patched code."""
    if "structured_output" not in request.node.nodeid and "kimi_k2" not in request.node.nodeid:
        monkeypatch.setattr("xgrammar.GrammarCompiler.__init__", lambda *_, **__: pytest.skip())


def pytest_collection_modifyitems(items):
    if path := os.environ.get("ONLY_TESTS"):
        selected_ids = set(json.loads(Path(path).read_text()))
        items[:] = [
            item for item in items if {item.nodeid, item.nodeid.partition("::")[0]} & selected_ids
        ]
    else:
        items[:] = _sample_cases(items)
    items.sort(key=lambda item: "caplog" not in item.fixturenames)


def _sample_cases(items):
    """Limit the number of cases for each test that is not about Kimi or the API entry points.

    Every test still runs, but a few have hundreds of cases that replay another model's output.
    """
    cases, rng = defaultdict(list), random.Random(0)
    for item in items:
        if "/entrypoints/" not in item.nodeid and "kimi" not in item.nodeid.lower():
            cases[item.nodeid.partition("[")[0]].append(item)
    excluded_items = {
        item
        for group in cases.values()
        for item in rng.sample(group, len(group))[_MAX_CASES_PER_TEST:]
    }
    return [item for item in items if item not in excluded_items]


def pytest_collection_finish():
    # Otherwise every garbage collection traverses all objects of torch and vLLM again.
    gc.freeze()


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_protocol(item):
    """Disable log capture after the tests that use `caplog`, which are sorted first.

    The capture is slow, because it visits all of vLLM's loggers three times for each test.
    """
    plugins = item.config.pluginmanager
    if "caplog" not in item.fixturenames and plugins.has_plugin("logging-plugin"):
        plugins.unregister(name="logging-plugin")


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_makereport(call):
    """Turn a missing download into a skip before pytest formats the traceback.

    More than a thousand tests need another model's tokenizer, and their tracebacks are expensive.
    """
    if call.excinfo and _MISSING_DOWNLOAD_PATTERN.search(str(call.excinfo.value)):
        with pytest.raises(pytest.skip.Exception) as call.excinfo:
            pytest.skip("needs a download")


def pytest_collectreport(report):
    if not report.passed:
        _record_outcome(report)


def pytest_runtest_logreport(report):
    if report.when == "call" or not report.passed:
        _record_outcome(report)


def pytest_sessionfinish():
    Path(os.environ["OUTCOMES_FILE"]).write_text(json.dumps(OUTCOMES))


def _record_outcome(report):
    message = report.longreprtext[-600:]
    OUTCOMES[report.nodeid] = [
        "skipped" if _MISSING_DOWNLOAD_PATTERN.search(message) else report.outcome,
        message,
    ]
