"""Tests for the default settings of the image and of the documented deployments."""

import pytest

from tests.deploy.helpers import get_code_block
from tests.support import REPOSITORY

DEPLOYMENTS = {
    "image": (REPOSITORY / "Dockerfile.mi300x").read_text(),
    "documented Dockerfile": get_code_block("Your own Dockerfile", "dockerfile"),
    "documented run command": get_code_block("Run the server", "sh"),
    "Kubernetes manifest": get_code_block("Kubernetes", "yaml"),
}


@pytest.mark.parametrize("name", DEPLOYMENTS)
def test_strict_tools_is_not_enabled(name):
    """A token mask can turn a call to an undeclared tool into a call to a declared one."""
    assert "KPATCH_STRICT_TOOLS" not in DEPLOYMENTS[name]
    # vLLM accepts underscores in place of hyphens in an option's name.
    assert "tool-strict-level" not in DEPLOYMENTS[name].replace("_", "-")
