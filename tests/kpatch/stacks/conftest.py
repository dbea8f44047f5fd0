import pytest

from tests.kpatch.stacks.capture_fixture import CaptureFixture
from tests.kpatch.stacks.rebase_fixture import RebaseFixture


@pytest.fixture
def rebase_fixture(tmp_path):
    return RebaseFixture(tmp_path)


@pytest.fixture
def capture_fixture(tmp_path):
    return CaptureFixture(tmp_path)
