"""Fixtures that run a patched API server for each tested vLLM release."""

import os

import pytest

from tests.harness.serving import Server
from tests.kpatch.helpers import run_cli
from tests.support import copy_release

# One release for each generation of vLLM's parser interface. KPATCH_SERVED_RELEASES overrides it.
SERVED_RELEASES = os.environ.get(
    "KPATCH_SERVED_RELEASES", "0.36.0 0.35.0 0.24.0 0.22.1 0.19.1"
).split()


def create_patched_install(version, directory):
    """Copy vLLM `version` into `directory`, apply the default patches, and return its root.

    The cache kernels are skipped, because they do not affect responses.
    """
    root = copy_release(version, directory)
    run_cli("apply", "--path", root, "--skip=cache-kernels")
    return root


@pytest.fixture(
    scope="session",
    params=[
        pytest.param(release, marks=pytest.mark.xdist_group(f"kimi-{release}"))
        for release in SERVED_RELEASES
    ],
)
def version(request):
    return request.param


@pytest.fixture(scope="session")
def server(version, tmp_path_factory):
    with Server(
        version, create_patched_install(version, tmp_path_factory.mktemp(version))
    ) as server:
        yield server
