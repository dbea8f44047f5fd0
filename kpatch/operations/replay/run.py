"""Replay model outputs on a stock and a patched copy of the install, built from symlinks."""

import json
import os
import shutil
import tempfile
import threading
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from kpatch.checks.result import CheckResult
from kpatch.checks.subprocess_runner import CheckScript, run_with_package
from kpatch.errors import CommandFailedError, KpatchError
from kpatch.operations.apply import plan_write
from kpatch.operations.context import OperationContext
from kpatch.operations.replay.input_parser import ReplayInput, read_replay_inputs
from kpatch.paths import STORE, VLLM, split_path
from kpatch.planning.status import InstallStatus

_PROGRESS_INTERVAL_SECONDS = 3
_VARIANTS = ("stock", "patched")


class ReplayResult(NamedTuple):
    line: int
    id: str | None
    stock: dict[str, Any]
    patched: dict[str, Any]
    """The response that a client receives, or an object with the key `error`."""
    repairs: list[str]
    invalid_calls: list[str]
    """The reason for each invalid call in the patched response."""

    @property
    def differs(self) -> bool:
        """Whether the responses differ, ignoring leading and trailing whitespace.

        Tool call ids may be random, so they are compared only if kpatch repaired one.
        """

        def normalize_response(response: dict[str, Any]) -> object:
            calls = [
                (
                    call["id"] if "id" in self.repairs else None,
                    call["name"],
                    _normalize_text(call["arguments"]),
                )
                for call in response.get("tool_calls", ())
            ]
            return {
                **{key: _normalize_text(value) for key, value in response.items()},
                "tool_calls": calls,
            }

        return normalize_response(self.stock) != normalize_response(self.patched)


def _normalize_text(value: object) -> object:
    return value.strip() or None if isinstance(value, str) else value


def replay_responses(
    context: OperationContext, file: Path, *, model: Path | None, id_filter: str | None
) -> tuple[InstallStatus, list[ReplayResult]]:
    """Replay the outputs in `file` on stock and patched vLLM, without modifying the install."""
    inputs = read_replay_inputs(file, id_filter)
    if model and not (model / "tokenizer_config.json").is_file():
        raise KpatchError(
            f"{model} contains no tokenizer_config.json.",
            hint="Set --model to the model directory, or omit it.",
        )
    with (
        context.open_install() as install,
        tempfile.TemporaryDirectory(prefix="kpatch-") as temp_directory,
    ):
        install_status = plan_write(context, install, replan=True)
        assert install_status.comparison is not None
        stock = {path: install.read_original(path) for path in install.record.files}
        planned = install_status.comparison.expected_files.items()
        patched = stock | {path: data for path, data in planned if isinstance(data, bytes)}
        patched |= {path: None for path, data in planned if data is None}
        directories = [Path(temp_directory, variant) for variant in _VARIANTS]
        for directory, files in zip(directories, (stock, patched), strict=True):
            _create_linked_copy(install.target.package_directory, directory, files)
        context.progress(f"Importing vLLM twice in {install.target.python}")
        results = _run_in_parallel(
            context, _find_replay_script(context), directories, inputs, model
        )
    responses = [
        ReplayResult(
            line_number,
            replay_input.get("id"),
            stock_result["reply"],
            patched_result["reply"],
            patched_result["repairs"],
            patched_result["invalid_calls"],
        )
        for (line_number, replay_input), stock_result, patched_result in zip(
            inputs.items(), *results, strict=True
        )
    ]
    return install_status, responses


def _find_replay_script(context: OperationContext) -> Path:
    catalog = context.catalog
    built_in = (
        catalog.load_patch(source.id) for source in catalog.sources.values() if source.built_in
    )
    return next(patch.replay for patch in built_in if patch.replay)


def _create_linked_copy(package: Path, directory: Path, files: Mapping[str, bytes | None]) -> None:
    """Copy `package` into `directory` as symlinks, and then write `files` into the copy.

    The install is safe from bytecode writes: Python replaces a symlink and does not follow it.
    """
    shutil.copytree(
        package.absolute(), directory / VLLM, copy_function=os.symlink, ignore=lambda *_: [STORE]
    )
    for parent, _, _ in os.walk(directory):
        os.chmod(parent, 0o700)  # copytree preserves the modes of a read-only install.
    for path, data in files.items():
        if split_path(path)[0] == VLLM:
            (directory / path).unlink(missing_ok=True)
            if data is not None:
                (directory / path).parent.mkdir(parents=True, exist_ok=True)
                (directory / path).write_bytes(data)


def _run_in_parallel(
    context: OperationContext,
    script: Path,
    directories: list[Path],
    inputs: dict[int, ReplayInput],
    model: Path | None,
) -> list[list[Any]]:
    input_file = directories[0].with_name("lines.json")
    input_file.write_text(json.dumps(list(inputs.values())))
    check_results: dict[Path, CheckResult] = {}

    def run_variant(directory: Path) -> None:
        arguments = {
            "lines_file": str(input_file),
            "results_file": str(directory / "results"),
            "model": model and str(model.absolute()),
        }
        job = CheckScript("replay", script, arguments, optional=False)
        check_results[directory] = run_with_package(context.target, directory / VLLM, job)

    def read_results(directory: Path) -> list[bytes]:
        return (directory / "results").read_bytes().splitlines()

    for directory in directories:
        (directory / "results").touch()
    # Daemon threads do not delay Ctrl-C. Their subprocesses exit with this process.
    threads = [
        threading.Thread(target=run_variant, args=[directory], daemon=True)
        for directory in directories
    ]
    for thread in threads:
        thread.start()
    last_report_time = time.monotonic()
    for thread in threads:
        while thread.is_alive():
            thread.join(_PROGRESS_INTERVAL_SECONDS)
            completed_count = min(len(read_results(directory)) for directory in directories)
            if (
                0 < completed_count < len(inputs)
                and time.monotonic() - last_report_time >= _PROGRESS_INTERVAL_SECONDS
            ):
                context.progress(f"Replayed {completed_count} of {len(inputs)}")
                last_report_time = time.monotonic()
    for directory in directories:
        if (completed_count := len(read_results(directory))) < len(inputs):
            position = (
                f"at line {list(inputs)[completed_count]}"
                if completed_count
                else "before its first response"
            )
            reason = (
                check_results[directory].detail
                if directory in check_results
                else "it could not be started"
            )
            model_hint = "--model must be the directory of a Kimi model. " if model else ""
            raise CommandFailedError(
                f"The {directory.name} server stopped {position}: {reason}",
                hint=f"{model_hint}`kpatch verify` checks the install itself. "
                f"{context.target.python_hint}".rstrip(),
            )
    return [list(map(json.loads, read_results(directory))) for directory in directories]
