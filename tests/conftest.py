"""Test environment settings, collection rules, and fixtures for third-party reference files."""

import functools
import gc
import itertools
import os
from pathlib import Path

import pytest

from kpatch.api import file_content
from tests.harness import warm_start
from tests.support import OFFLINE, OLDER_RELEASES, RELEASES

os.environ.update(OFFLINE)
# A developer's own settings must not choose the target or the architectures.
for variable in (
    "VIRTUAL_ENV",
    "KPATCH_PYTHON",
    "KPATCH_CONFIG",
    "PYTORCH_ROCM_ARCH",
    "TORCH_CUDA_ARCH_LIST",
):
    os.environ.pop(variable, None)
# huggingface_hub passes this timeout to epoll, which raises OverflowError above about 24 days.
if int(os.environ.get("HF_HUB_ETAG_TIMEOUT") or 0) > 2_000_000:
    os.environ["HF_HUB_ETAG_TIMEOUT"] = "2000000"
# Without cached bytecode, vLLM takes four times as long to start.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
# Each core already runs a pytest worker, so more torch and numpy threads would only waste CPU time.
os.environ["OMP_NUM_THREADS"] = "1"
warm_start.enable_warm_start()
# Collect garbage rarely, as the kpatch command does. Many tests run it in this process, and its
# syntax trees are large and long-lived.
gc.set_threshold(300_000)
# Hundreds of plans in this process parse the same files. These functions are pure, so cache them.
file_content._parse_module = functools.lru_cache(100)(file_content._parse_module)
file_content._serialize_unedited = functools.lru_cache(100)(file_content._serialize_unedited)
file_content.find_syntax_error = functools.lru_cache(1000)(file_content.find_syntax_error)


def _get_release_parameters(item):
    parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
    return [
        value
        for value in parameters
        if type(value) is str and value in (*OLDER_RELEASES, *RELEASES)
    ]


def pytest_itemcollected(item):
    """Mark a test case as `long` if it has a release parameter other than the newest release."""
    if any(release != RELEASES[-1] for release in _get_release_parameters(item)):
        item.add_marker("long")


def _is_before_its_release(item):
    since_marker = item.get_closest_marker("since")
    return since_marker and any(
        release < since_marker.args[0] for release in _get_release_parameters(item)
    )


def pytest_collection_modifyitems(items):
    items[:] = itertools.filterfalse(_is_before_its_release, items)
    items.sort(key=lambda item: not item.get_closest_marker("first"))


def pytest_runtest_setup(item):
    os.environ["KPATCH_TEST_IS_LONG"] = "1" if item.get_closest_marker("long") else "0"


@pytest.fixture(scope="session")
def reference():
    """Return a function that locates third-party files, and skips the test if they are missing.

    See docs/contributing.md for the contents of `$KPATCH_REFERENCE`.
    """
    directory = Path(os.environ.get("KPATCH_REFERENCE") or Path.home() / ".cache/kpatch-reference")

    def get_path(name, *required_files):
        for relative_path in (name, *(f"{name}/{file}" for file in required_files)):
            if not (directory / relative_path).exists():
                pytest.skip(f"$KPATCH_REFERENCE does not contain {relative_path}")
        return directory / name

    return get_path


@pytest.fixture(scope="session")
def kimi_model(reference):
    """Return the directory with Moonshot's tokenizer code, tokenizer data and chat template."""
    code = ("tokenization_kimi.py", "tool_declaration_ts.py")
    data = ("tiktoken.model", "tokenizer_config.json", "chat_template.jinja")
    return reference("kimi-model", *code, *data)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """Turn a skip into a failure in CI, so that a missing tool cannot hide a test."""
    report = yield
    can_skip = item.get_closest_marker("gpu") or item.get_closest_marker("reference")
    if report.skipped and os.environ.get("CI") and not can_skip:
        report.outcome = "failed"
        report.longrepr = f"Only `gpu` and `reference` tests may skip in CI: {report.longrepr}"
    return report
