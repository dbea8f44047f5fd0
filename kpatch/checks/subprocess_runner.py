"""Run imports and check scripts in a subprocess that executes `subprocess_main`."""

from __future__ import annotations

import json
import os
import signal
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from kpatch.checks.result import CheckResult
from kpatch.environment.target import Target
from kpatch.paths import VLLM
from kpatch.store.install import Install

_TIMEOUT_SECONDS = 1800
# Without these variables, importing vLLM can contact external hosts.
_OFFLINE_VARIABLES = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "VLLM_HOST_IP": "127.0.0.1"}
_SUBPROCESS_MAIN = Path(__file__).with_name("subprocess_main.py")
# Running the script by its file name would put kpatch's modules first on the target's sys.path.
_BOOTSTRAP_CODE = (
    "import runpy, sys; del sys.argv[0]; runpy.run_path(sys.argv[0], run_name='__main__')"
)


class CheckScript(NamedTuple):
    name: str
    path: Path
    arguments: Mapping[str, object]
    optional: bool


def run_in_target(
    install: Install, modules: Sequence[str], scripts: Sequence[CheckScript]
) -> list[CheckResult]:
    """Import `modules` and run `scripts` in one subprocess, because importing vLLM is slow."""
    names = dict.fromkeys([VLLM, *(module.partition(".")[0] for module in modules)])
    return _run_job(
        install.target,
        {name: install.environment.find_directory(name) for name in names},
        modules,
        scripts,
    )


def run_with_package(target: Target, package: Path, script: CheckScript) -> CheckResult:
    """Run `script` with `package` as vLLM.

    Return the first failure, or else the script's result.
    """
    results = _run_job(
        target._replace(package_directory=package, is_explicit_path=True),
        {VLLM: package},
        [],
        [script],
    )
    return next((result for result in results if not result.is_ok), results[-1])


def _run_job(
    target: Target,
    packages: Mapping[str, Path | None],
    modules: Sequence[str],
    scripts: Sequence[CheckScript],
) -> list[CheckResult]:
    job = {
        "packages": {name: str(directory) for name, directory in packages.items()},
        "modules": modules,
        "scripts": [(str(script.path), script.arguments) for script in scripts],
    }
    with tempfile.TemporaryDirectory(prefix="kpatch-verify-") as temp_directory:
        job_file, results_file = (
            Path(temp_directory, "job.json"),
            Path(temp_directory, "results.jsonl"),
        )
        job_file.write_text(json.dumps(job))
        results_file.touch()
        exit_description = _run_subprocess(target, job_file, results_file)
        raw_results = [json.loads(line) for line in results_file.read_text().splitlines()]
    checks = [("imports", False), *((script.name, script.optional) for script in scripts)]
    results = [
        CheckResult(name, status, detail, needed=not (optional and status == "not run"))
        for (name, optional), (status, detail) in zip(checks, raw_results, strict=False)
    ]
    unreported = [name for name, _ in checks[len(results) :]]
    if unreported and (not results or results[0].is_ok):
        results.append(CheckResult(unreported.pop(0), "failed", exit_description))
    return results + [
        CheckResult(name, "not run", "an earlier check stopped the subprocess")
        for name in unreported
    ]


def _run_subprocess(target: Target, job_file: Path, results_file: Path) -> str:
    """Run the job, and describe how the process ended, for checks that reported no result."""
    search_path = [
        os.path.abspath(entry)
        for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep)
        if entry
    ]
    if target.is_explicit_path:
        search_path.insert(0, str(target.package_directory.parent))
    environment = {**os.environ, **_OFFLINE_VARIABLES, "PYTHONPATH": os.pathsep.join(search_path)}
    environment["TMPDIR"] = str(job_file.parent)
    environment.pop("PYTHONOPTIMIZE", None)  # It would disable the checks' assertions.
    # A running server may store its metrics in this directory.
    environment.pop("PROMETHEUS_MULTIPROC_DIR", None)
    environment.pop("KPATCH_INCIDENTS", None)  # A running server may log incidents to this file.
    command = [target.python, "-c", _BOOTSTRAP_CODE, _SUBPROCESS_MAIN, job_file, results_file]
    with tempfile.TemporaryFile() as log:
        # The subprocess exits when its stdin closes, which happens however this process ends.
        with subprocess.Popen(
            list(map(str, command)),
            cwd=job_file.parent,
            env=environment,
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            start_new_session=True,
        ) as process:
            try:
                exit_code = process.wait(_TIMEOUT_SECONDS)
            except subprocess.TimeoutExpired:
                return f"timed out after {_TIMEOUT_SECONDS} s"
            finally:
                with suppress(ProcessLookupError, PermissionError):
                    # Also kill the processes that a check started.
                    os.killpg(process.pid, signal.SIGKILL)
        log.seek(0)
        last_lines = log.read().decode(errors="replace").splitlines()[-5:]
    description = (
        f"was killed by signal {-exit_code}" if exit_code < 0 else f"exited with code {exit_code}"
    )
    return "\n".join([f"{target.python} {description}", *last_lines])
