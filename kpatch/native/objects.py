"""Compile translation units in parallel, and cache the object files by content."""

import json
import os
import re
import subprocess
import tempfile
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

from kpatch.api.host import Host
from kpatch.errors import KpatchError
from kpatch.native.bindings import RegisteredOp, read_registered_ops
from kpatch.native.cache import get_or_build
from kpatch.native.compile_commands import BuildDescription, TranslationUnit
from kpatch.native.markers import parse_report, remove_report
from kpatch.native.symbols import Symbol, read_symbols
from kpatch.paths import compute_sha256

_MEMORY_PER_JOB = 3 * 2**30
_MAX_ERROR_LINES = 40


class CompileJob(NamedTuple):
    unit: TranslationUnit
    changes: Mapping[str, bytes | None]
    """The files that the unit may read and that differ from the release, including the unit."""


class ObjectFile(NamedTuple):
    path: Path
    symbols: list[Symbol]
    ops: set[RegisteredOp]
    markers: set[str]
    """The markers of the changes that the compiler did not skip."""


class ObjectCompiler:
    """Writes object files to `directory`, which must exist as long as they are in use."""

    def __init__(self, description: BuildDescription, host: Host, directory: Path) -> None:
        self._description = description
        self._host = host
        self._directory = directory
        self._objects: dict[str, ObjectFile] = {}
        self._lock = threading.Lock()

    def compile_units(self, jobs: Mapping[str, CompileJob]) -> dict[str, ObjectFile]:
        """Return the object of each job. Jobs must agree on the content of a changed file."""
        keys = {name: self._compute_key(job) for name, job in jobs.items()}
        pending = {keys[name]: job for name, job in jobs.items() if keys[name] not in self._objects}
        get_root = cache(partial(self._write_sources, list(pending.values())))
        with ThreadPoolExecutor(get_job_count()) as executor:
            futures = {
                key: executor.submit(self._load_object, key, job, get_root)
                for key, job in pending.items()
            }
            try:
                self._objects |= {key: future.result() for key, future in futures.items()}
            finally:
                executor.shutdown(cancel_futures=True)
        return {name: self._objects[key] for name, key in keys.items()}

    def _compute_key(self, job: CompileJob) -> str:
        inputs = (self._description.fingerprint, job.unit, sorted(job.changes.items()))
        return compute_sha256(repr(inputs).encode())

    def _write_sources(self, jobs: list[CompileJob]) -> Path:
        root = Path(tempfile.mkdtemp(dir=self._directory))
        changes = {path: content for job in jobs for path, content in job.changes.items()}
        self._description.write_sources(root, changes, [job.unit for job in jobs])
        return root

    def _load_object(self, key: str, job: CompileJob, get_root: Callable[[], Path]) -> ObjectFile:
        path = self._directory / f"{key}.o"
        build = partial(self._run_compiler, job.unit, get_root, path)
        entry = get_or_build(self._host.cache / "objects", key, build)
        markers, _, content = entry.partition(b"\n")
        path.write_bytes(content)
        return ObjectFile(
            path, read_symbols(path), read_registered_ops(content), set(json.loads(markers))
        )

    def _run_compiler(
        self, unit: TranslationUnit, get_root: Callable[[], Path], output_path: Path
    ) -> bytes:
        """Return the active markers as a line of JSON, followed by the object file."""
        with self._lock:
            root = get_root()
            architectures = ", ".join(self._host.architectures.names)
            self._host.progress(f"Compiling {unit.source} for {architectures}")
        process = subprocess.run(
            unit.get_command(str(output_path)),
            cwd=root,
            # A compiler that is interrupted leaves its temporary files behind.
            env={**os.environ, "TMPDIR": str(root)},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
        )
        if process.returncode:
            raise _create_compile_error(unit, process.returncode, remove_report(process.stdout))
        markers = json.dumps(sorted(parse_report(process.stdout)))
        return f"{markers}\n".encode() + output_path.read_bytes()


def _create_compile_error(unit: TranslationUnit, exit_code: int, output: str) -> KpatchError:
    lines = output.strip().splitlines()
    # Warnings can precede the first error by hundreds of lines.
    start = next((index for index, line in enumerate(lines) if re.search(r"\berror\b", line)), 0)
    excerpt = "\n".join(lines[start : start + _MAX_ERROR_LINES])
    return KpatchError(
        f"Cannot rebuild {unit.source}: {Path(unit.arguments[0]).name} exited with {exit_code}.\n"
        f"{excerpt}",
        hint="Correct the diff, or leave it out with --skip. If the compiler ran out of memory, "
        "set MAX_JOBS to a lower number.",
    )


def get_job_count() -> int:
    """Return $MAX_JOBS, as vLLM's build does, or else what the CPUs and the memory allow."""
    configured = os.environ.get("MAX_JOBS", "")
    if configured.isdecimal() and int(configured):
        return int(configured)
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limits = [len(os.sched_getaffinity(0)), memory // _MEMORY_PER_JOB]
    # These files contain a container's limits, or `max`.
    with suppress(OSError, ValueError):
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()) // _MEMORY_PER_JOB)
    with suppress(OSError, ValueError):
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        limits.append(-(-quota // period))
    return max(1, min(limits))
