"""Lint the Dockerfile and the shell scripts."""

from tests.deploy.helpers import find_executable, run_command
from tests.support import REPOSITORY


def test_dockerfile_passes_hadolint():
    assert run_command(find_executable("hadolint"), REPOSITORY / "Dockerfile.mi300x").stdout == ""


def test_scripts_pass_shellcheck():
    directory = REPOSITORY / "deploy"
    scripts = [directory / name for name in ("build", "verify", "push")]
    scripts += [REPOSITORY / ".ci/run", *(REPOSITORY / "scripts").iterdir()]
    options = ("--external-sources", "--check-sourced", f"--source-path={directory}")
    assert run_command(find_executable("shellcheck"), *options, *scripts).stdout == ""
