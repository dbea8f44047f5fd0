"""Run the code blocks of docs/upgrading.md unchanged, on real releases.

docker is a fake whose images are directories, in which the real kpatch applies and verifies the
patches. test_image.py builds the real Dockerfile.
"""

import os
import re
import shutil
import sys
from pathlib import Path

import pytest

from tests.deploy.helpers import run_command
from tests.kpatch.diffs.helpers import run_git
from tests.kpatch.stacks.rebase_fixture import (
    make_git_diff,
    read_release_file,
    replace_once,
    write_file,
)
from tests.support import REPOSITORY, copy_release, get_warm_python

FAKE_DOCKER = """#!/bin/bash
set -eu
case $1 in
pull) test -d "$IMAGES/${2##*:}" ;;
image) test -d "$IMAGES/${5##*:}" && echo "sha256:${5##*:}" ;;
build)
    image=${*: -2:1} && site=$IMAGES/${image##*:}
    cp -al "$IMAGES/${BASE_IMAGE##*:}" "$site"
    export PYTHONPATH=$site
    kpatch apply && kpatch status --json > "$site/status.json"
    python3 deploy/fingerprint.py "$site/status.json" > "$site/fingerprint" ;;
run)
    while [[ $1 != --entrypoint ]]; do shift; done
    program=$2 site=$IMAGES/${3##*:}
    shift 3
    words=("${@//\\/opt\\/kpatch/$site}")
    PYTHONPATH=$site exec "$program" "${words[@]//\\/tmp\\/verify.xml/$site/verify.xml}" ;;
esac
"""
COUNTER, SCHEDULER = "vllm/utils/counter.py", "vllm/v1/core/sched/scheduler.py"


def write_stack(directory):
    """Write a backport to a line that 0.36.0 rewrites, and a second diff that requires it."""
    old, new = (read_release_file(SCHEDULER, release) for release in ("0.35.0", "0.36.0"))
    line = next(
        candidate
        for candidate in old.splitlines(True)
        if candidate.strip() not in new and old.count(candidate) == 1
    )
    backport = make_git_diff(
        SCHEDULER, old, replace_once(old, line, f"{line[:-1]}  # Backported.\n")
    )
    write_file(directory, "vllm-patches/pr-12345.patch", backport)
    counter = read_release_file(COUNTER, "0.35.0")
    team_diff = make_git_diff(COUNTER, counter, replace_once(counter, "+= num\n", "+= abs(num)\n"))
    write_file(directory, "vllm-patches/team.patch", f"Requires: pr-12345\n\n{team_diff}")
    # One built-in patch is enough, so keep only the one that is fastest to verify.
    write_file(
        directory,
        "kpatch.toml",
        'patches = ["vllm-patches"]\nskip = ["kimi-*", "cache-*", "aiter-*"]',
    )


@pytest.mark.long
def test_documented_upgrade_steps(tmp_path):
    checkout, images, tools = tmp_path / "checkout", tmp_path / "images", tmp_path / "tools"
    shutil.copytree(REPOSITORY / "deploy", checkout / "deploy")
    write_stack(checkout)
    for step in ("init", "config user.name A", "config user.email a@example.com", "add ."):
        run_git(checkout, *step.split())
    run_git(checkout, "commit", "-m", "On 0.35.0")
    copy_release("0.36.0", images / "v0.36.0")
    nightly = copy_release("0.36.0", images / "nightly")
    write_file(
        nightly,
        COUNTER,
        replace_once(
            read_release_file(COUNTER, "0.36.0"), "inc(self, num: int = 1", "inc(self, num=1"
        ),
    )
    write_file(tools, "docker", FAKE_DOCKER)
    # Each code block runs in a separate shell, so `date` must return a constant.
    write_file(tools, "date", "#!/bin/sh\necho today\n")
    for tool in tools.iterdir():
        tool.chmod(0o755)
    env = {
        "PATH": os.pathsep.join([str(tools), str(Path(sys.executable).parent), os.environ["PATH"]]),
        "KPATCH_PYTHON": str(get_warm_python("0.36.0")),
        "IMAGES": str(images),
        "DEVICES": str(tools),
    }

    exit_codes, fingerprints, exports = [], [], ""
    for block in re.findall(
        r"```sh\n(.*?)```", (REPOSITORY / "docs/upgrading.md").read_text(), re.S
    ):
        script = f'cd "$0"\n{exports}{block}'
        process = run_command(
            "bash", "-o", "pipefail", "-euc", script, checkout, env=env, check=False
        )
        print(block, process.stdout, process.stderr)
        exit_codes.append(process.returncode)
        exports += "".join(re.findall(r"^export .*\n", block, re.MULTILINE))
        if "deploy/verify" in block:
            image = images / (checkout / "reports/verified-image").read_text().strip().split(":")[1]
            assert "+= abs(num)" in (image / COUNTER).read_text()
            fingerprints.append((checkout / "reports/fingerprint").read_text())
    assert exit_codes == [1, 1, 0, 0, 0, 0], (
        "the backport is drift, then a conflict, and then dropped"
    )
    assert len(set(fingerprints)) == 2
    assert "num=1" in (checkout / "vllm-patches/team.patch").read_text()
