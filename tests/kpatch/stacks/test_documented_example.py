"""Run the example in docs/patch-stacks.md verbatim, on real vLLM and transformers installs."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import REPOSITORY, copy_release, get_vllm_python

pytestmark = [pytest.mark.long, pytest.mark.first]


def create_environment(directory, version):
    """Create a venv with its own vLLM and transformers, and shared dependencies."""
    shared_python = get_vllm_python(version)
    subprocess.run([shared_python, "-m", "venv", "--without-pip", directory], check=True)
    (shared_site,) = shared_python.parent.parent.glob("lib/python3*/site-packages")
    (site,) = directory.glob("lib/python3*/site-packages")
    copy_release(version, site)
    copy_option = "-al" if shared_site.stat().st_dev == site.stat().st_dev else "-a"
    transformers_paths = [
        shared_site / "transformers",
        *shared_site.glob("transformers-*.dist-info"),
    ]
    subprocess.run(["cp", copy_option, *transformers_paths, site], check=True)
    (site / "shared.pth").write_text(f"{shared_site}\n")
    return site


def test_documented_example(tmp_path):
    create_environment(tmp_path / "old", "0.27.1")
    site = create_environment(tmp_path / "new", "0.28.0")
    example = (REPOSITORY / "docs/patch-stacks.md").read_text().split("\n## ")[1]
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    variables, output, exit_codes = "", "", []
    for preceding_line, kind, block in re.findall(r"(.*)\n\n```(\w+)\n((?s:.*?))```", example):
        if kind == "diff":
            (tmp_path / re.findall(r"`(.*?)`", preceding_line)[-1]).write_text(block)
        elif kind == "sh":
            command = ["bash", "-euc", f"exec 2>&1\n{variables}{block}"]
            env = {**os.environ, "PATH": path}
            process = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
            assert process.returncode == ("exits with 1" in preceding_line), process.stdout
            variables += "".join(re.findall(r"^(?:export )?\w+=.*\n", block, re.MULTILINE))
            output = process.stdout
            exit_codes.append(process.returncode)
        elif block.startswith("<<<<<<<"):
            assert block in next(tmp_path.glob("fixes/.*/conflicts/*/vllm/**/*.py")).read_text()
        else:
            for line in block.splitlines():
                assert line == "..." or " ".join(line.split()) in " ".join(output.split())
    assert exit_codes == [0, 0, 1, 0, 0]
    assert re.search(r"imports +passed", output)
    serving = (site / "vllm/entrypoints/openai/chat_completion/serving.py").read_text()
    assert "priority=max(self._get_priority(request, raw_request), 0)," in serving
    assert 'get("VLLM_HTTP_TIMEOUT_KEEP_ALIVE", "75")' in (site / "vllm/envs.py").read_text()
    assert "= logging.ERROR\n" in (site / "transformers/utils/logging.py").read_text()
