"""Fill the cache with the vLLM releases, environments and clients that the tests use.

Without --all, this downloads only the dependencies of the tests that are not marked `long`.
"""

import os
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from kpatch.environment.wheels import fetch_release
from tests.clients.environments import PROGRAMS, install_client
from tests.deploy.newest_python import prepare_python_environment
from tests.patches.kimi.conftest import SERVED_RELEASES
from tests.support import ENVIRONMENTS, OLDER_RELEASES, RELEASES, REPOSITORY, run_in_vllm
from tests.vllm_suite import sources

_START_SERVER = """
import asyncio, sys
sys.path.append(sys.argv[1])
import bootstrap, clients, vllm.entrypoints.cli.serve, vllm.v1.engine.core
asyncio.run(bootstrap.start_test_server())
"""


def prepare_environment(release):
    """Start a server of `release` once, so that every copy of the release includes its bytecode."""
    root, harness = fetch_release(release), REPOSITORY / "tests/harness"
    if not (marker := root.with_name(f".{release}.compiled")).exists():
        run_in_vllm(release, root, "-c", _START_SERVER, harness)
        marker.touch()


def prepare_client(name):
    with tempfile.TemporaryDirectory() as temp_directory:
        install_client(name, Path(temp_directory))


def iter_all_jobs():
    """Yield a `(function, *arguments)` tuple for every dependency of the test suite."""
    yield from (
        (prepare_environment, release)
        for release in dict.fromkeys([*ENVIRONMENTS, *SERVED_RELEASES])
    )
    yield from ((fetch_release, release) for release in (*RELEASES, *OLDER_RELEASES))
    yield from ((prepare_client, path.name) for path in PROGRAMS.glob("[a-z]*") if path.is_dir())
    yield from ((sources.fetch_suite, release) for release in ENVIRONMENTS)
    yield from (
        (job,)
        for job in (
            sources.fetch_plugins,
            sources.fetch_tokenizer_cache,
            prepare_python_environment,
        )
    )


def iter_default_jobs():
    """Yield the jobs for the newest environment, and for the older sources that tests read."""
    yield prepare_environment, ENVIRONMENTS[-1]
    yield from ((fetch_release, release) for release in ("0.19.1", "0.20.2", "0.27.1", "0.28.0"))


if __name__ == "__main__":
    jobs, size_gb = (iter_all_jobs(), 30) if "--all" in sys.argv else (iter_default_jobs(), 10)
    print(f"Downloading the test dependencies (once; about {size_gb} GB on disk)", flush=True)
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    with ThreadPoolExecutor(4) as pool:
        for future in [pool.submit(*job) for job in jobs]:
            future.result()
