"""Run vLLM's serving and parser tests. A test that passes on stock vLLM must pass when patched."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.kpatch.helpers import run_cli
from tests.support import (
    ENVIRONMENTS,
    build_vllm_environment,
    copy_release,
    get_vllm_python,
)
from tests.vllm_suite import sources

pytestmark = [pytest.mark.long, pytest.mark.first]
_PARSERS = ("reasoning", "tool_parsers", "detokenizer", "v1/engine/test_fast_incdec_*.py")
_OPENAI = ("chat_completion", "responses", "parser")
TEST_PATTERNS = {
    "0.19.1": (
        *_PARSERS,
        *(f"entrypoints/openai/{name}" for name in _OPENAI),
        *("entrypoints/anthropic", "tool_use", "v1/structured_output/test_*structured_output*.py"),
    ),
    "0.36.0": (
        *_PARSERS,
        *(f"entrypoints/unit_tests/openai/{name}" for name in _OPENAI),
        *(f"entrypoints/unit_tests/openai/test_{name}.py" for name in ("tool_*", "render_parity")),
        *(f"entrypoints/unit_tests/{name}" for name in ("anthropic", "tool_use")),
        "entrypoints/unit_tests/launchers/test_frontend_selection.py",
        *("parser", "renderers/test_kimi_k3.py", "v1/structured_output/test_*_manager.py"),
    ),
}
# Without a minimum, a suite that no longer runs would appear to have no regressions.
MIN_PASS_COUNT = {"0.19.1": 480, "0.36.0": 4_000}


def run_suite(version, root, temp_directory, paths, test_ids=None):
    """Run the tests in `paths`, and return `{test id: [outcome, message]}`.

    They run in an empty network namespace, because some of them try to access the network.
    """
    temp_directory.mkdir()
    import_paths = (root, sources.fetch_plugins(), Path(__file__).with_name("plugin"))
    environment = {
        **{
            name: value
            for name, value in build_vllm_environment(root).items()
            if "PYTEST" not in name
        },
        "PYTHONPATH": os.pathsep.join(map(str, import_paths)),
        "PYTHONHASHSEED": "0",
        "OMP_NUM_THREADS": "1",
        "HF_HOME": str(sources.fetch_tokenizer_cache()),
        "HF_HUB_OFFLINE": "1",
        "VLLM_CACHE_ROOT": str(temp_directory / "cache"),
        "OUTCOMES_FILE": str(temp_directory / "outcomes.json"),
    }
    if test_ids:
        (temp_directory / "only.json").write_text(json.dumps(test_ids))
        environment["ONLY_TESTS"] = str(temp_directory / "only.json")
    command = [
        "unshare",
        "--map-root-user",
        "--net",
        get_vllm_python(version),
        "-m",
        "pytest",
        "-q",
    ]
    command += ["-p", "outcomes", "-p", "no:cacheprovider", "-p", "no:warnings", "--tb=native"]
    command += ["--rootdir=.", "-c", os.devnull, "--continue-on-collection-errors"]
    # This file takes a minute, and tests no patched code.
    command += ["--ignore-glob=*/test_hermes_tool_parser.py"]
    command += [f"--basetemp={temp_directory / 'tmp'}", *paths]
    process = subprocess.run(
        command, cwd=sources.fetch_suite(version), env=environment, capture_output=True, text=True
    )
    assert process.returncode in (0, 1), process.stdout[-3000:] + process.stderr[-3000:]
    return json.loads((temp_directory / "outcomes.json").read_text())


@pytest.mark.parametrize("version", ENVIRONMENTS)
def test_no_regressions_against_stock(version, tmp_path):
    stock, patched = (copy_release(version, tmp_path / name) for name in ("stock", "patched"))
    run_cli("apply", "--path", patched, "--skip", "cache-kernels")
    suite = sources.fetch_suite(version)
    matches = {pattern: list(suite.glob(f"tests/{pattern}")) for pattern in TEST_PATTERNS[version]}
    assert [pattern for pattern, paths in matches.items() if not paths] == [], (
        "these patterns match no vLLM test"
    )
    paths = [
        str(path.relative_to(suite)) for matched_paths in matches.values() for path in matched_paths
    ]

    outcomes = run_suite(version, patched, tmp_path / "first", sorted(paths))
    failures = {
        test_id: message for test_id, (outcome, message) in outcomes.items() if outcome == "failed"
    }
    pass_count = sum(outcome == "passed" for outcome, _ in outcomes.values())
    # Only a test that fails on the patched release can be a regression, so rerun only those.
    files = sorted({test_id.partition("::")[0] for test_id in failures})
    stock_outcomes = run_suite(version, stock, tmp_path / "second", files, test_ids=[*failures])
    regressions = [
        test_id for test_id, (outcome, _) in stock_outcomes.items() if outcome == "passed"
    ]
    print(
        f"{pass_count} pass patched; {len(failures)} fail, "
        f"of which {len(regressions)} pass on stock"
    )

    assert not regressions, "\n".join(
        f"{test_id}: {failures.get(test_id, '')}" for test_id in regressions
    )
    assert pass_count >= MIN_PASS_COUNT[version]
