"""Fixtures for the engine's tests."""

import pytest

from tests.kpatch.helpers import RELEASE, copy_minimal_release, make_mixed_diff, write_patches
from tests.support import copy_release


@pytest.fixture
def full_install(tmp_path):
    """An install with all Python files of a real vLLM release."""
    return copy_release(RELEASE, tmp_path / "site")


@pytest.fixture
def minimal_install(tmp_path):
    """An install with the metadata and a few files of a real vLLM release."""
    return copy_minimal_release(tmp_path / "minimal")


@pytest.fixture
def sample_patch_options(tmp_path):
    """Options that select one diff, which edits, adds, deletes and renames."""
    return write_patches(tmp_path / "patches", {"tweak.patch": make_mixed_diff()})
