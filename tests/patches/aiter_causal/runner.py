"""Run a release's AITER backend, stock and patched, through in_vllm/main.py."""

import json
from pathlib import Path

from kpatch.paths import PATCHES
from tests.kpatch.helpers import run_cli
from tests.patches.harness import read_source
from tests.support import copy_release, replace_file, run_in_vllm

PATCH = "aiter-causal"
BACKEND = "v1/attention/backends/rocm_aiter_fa.py"


def run_backends(version, directory, runs, transform=str, **other_backends):
    """Run `runs` on the stock and patched backends of vLLM `version`, and return the results.

    `transform` modifies the backend's source before it is patched. Each value of `other_backends`
    is the source of an additional backend.
    """
    root = copy_release(version, directory / "release")
    replace_file(root / "vllm" / BACKEND, transform(read_source(version, BACKEND)))
    run_cli("apply", "--path", root, "--only", PATCH)
    backends = {"patched": str(root / "vllm" / BACKEND)}
    for name, text in {"stock": read_source(version, BACKEND), **other_backends}.items():
        (directory / f"{name}.py").write_text(text)
        backends[name] = str(directory / f"{name}.py")
    job = json.dumps({"backends": backends, "runs": runs, "patches": str(PATCHES)})
    process = run_in_vllm(version, root, Path(__file__).parent / "in_vllm/main.py", job)
    return json.loads(process.stdout.splitlines()[-1])


def get_failures(outcomes):
    return {name: text for name, text in outcomes.items() if text not in ("correct", "unsupported")}
