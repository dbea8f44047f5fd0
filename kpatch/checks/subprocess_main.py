"""Entry point of the subprocess that imports the patched modules and runs the check scripts.

It runs in the target's interpreter, where kpatch may not be installed. It reads a job from the file
in its first argument. It appends one JSON line per check to the file in its second argument, so
that a crash does not lose earlier results.
"""

import gc
import importlib
import importlib.util
import json
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from functools import partial
from importlib.machinery import SourceFileLoader
from typing import Any


def import_modules(packages: dict[str, str], names: list[str]) -> str:
    """Import vLLM and the modules in `names`, and check that they run from the patched sources.

    `packages` maps each package name to the directory that it must be imported from.
    """
    for package, directory in packages.items():
        spec = importlib.util.find_spec(package)
        locations = list(spec.submodule_search_locations or ()) if spec else []
        if not any(
            os.path.isdir(location) and os.path.samefile(location, directory)
            for location in locations
        ):
            actual = (
                f"imports {package} from {locations[0]}" if locations else f"cannot find {package}"
            )
            raise RuntimeError(f"{sys.executable} {actual}; expected it in {directory}")
    for name in ("vllm", *names):
        try:
            module = importlib.import_module(name)
        except BaseException as error:
            raise ImportError(f"{name} does not import: {describe_error(error)}") from None
        path = module.__spec__ and module.__spec__.origin
        if name in names and path and path.endswith(".so"):
            raise ImportError(f"{name} runs from {path}, not from its patched source")
        if name in names and path and path.endswith(".py"):
            loader = SourceFileLoader(name, path)
            if loader.get_code(name) != loader.source_to_code(loader.get_data(path), path):
                bytecode_path = importlib.util.cache_from_source(path)
                raise ImportError(f"{name} runs from stale bytecode: delete {bytecode_path}")
    return f"{len(names)} modules import in {sys.executable}"


def run_script(path: str, arguments: dict[str, Any]) -> str:
    """Call `check(**arguments)` in the script at `path`, and return its detail text."""
    package = register_package(os.path.dirname(path))
    name = f"{package}.{os.path.splitext(os.path.basename(path))[0]}"
    module = sys.modules[name] = type(sys)(name)
    module.__file__, module.__package__ = path, package
    with open(path, "rb") as source:
        exec(compile(source.read(), path, "exec", dont_inherit=True), module.__dict__)
    result = module.check(**arguments)
    if result is not None and not isinstance(result, str):
        raise TypeError(f"check() in {path} returned {result!r}: return text, or raise to fail")
    return result or "passed"


def register_package(directory: str) -> str:
    """Register `directory` as a package with a unique name, so that relative imports work."""
    parent, name = os.path.split(directory)
    if all(os.path.isfile(f"{path}/__init__.py") for path in (directory, parent)) and name:
        package = f"{register_package(parent)}.{name}"
    else:
        package = f"kpatch_checks_{abs(hash(directory)):x}"
    sys.modules.setdefault(package, type(sys)(package)).__path__ = [directory]
    return package


def describe_error(error: BaseException) -> str:
    """Format `error`, with its type and location unless this module raised it."""
    frames = [
        frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename[0] != "<"
    ]
    if frames[-1].filename == __file__:
        return str(error)
    return f"{type(error).__name__}: {error} ({frames[-1].filename}:{frames[-1].lineno})"


def run_check(check: Callable[[], str]) -> tuple[str, str]:
    """Run `check`, and return its status and detail text."""
    try:
        return "passed", check()
    except BaseException as error:
        if type(error).__name__ == "SkipTest":
            return "not run", str(error)
        return "failed", describe_error(error)


def exit_with_parent() -> None:
    """Kill this process group when kpatch exits.

    kpatch holds the write end of stdin, and starts this process as a process group leader.
    """
    parent_pipe = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    def wait_for_parent_exit() -> None:
        os.read(parent_pipe, 1)
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=wait_for_parent_exit, daemon=True).start()


def main(job_file: str, results_file: str) -> None:
    exit_with_parent()
    # Garbage collection takes a fifth of vLLM's import time, and frees nothing.
    gc.set_threshold(1_000_000)
    with open(job_file, encoding="utf-8") as file:
        job = json.load(file)
    checks: list[Callable[[], str]] = [partial(import_modules, job["packages"], job["modules"])]
    checks += [partial(run_script, script, arguments) for script, arguments in job["scripts"]]
    for check in checks:
        status, detail = run_check(check)
        with open(results_file, "a", encoding="utf-8") as results:
            print(json.dumps([status, detail]), file=results)
        if check is checks[0] and status != "passed":
            break
    # Skip interpreter shutdown, which takes seconds with torch and vLLM loaded.
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
