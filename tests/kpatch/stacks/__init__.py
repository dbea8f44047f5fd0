import pytest

pytest.register_assert_rewrite(
    "tests.kpatch.stacks.capture_fixture", "tests.kpatch.stacks.rebase_fixture"
)
