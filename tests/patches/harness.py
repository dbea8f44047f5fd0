"""Helpers that plan a patch on a modified release, and run a driver before and after a patch."""

import ast
import json
from pathlib import Path

from kpatch.testing import fetch_release, plan
from tests.kpatch.helpers import run_cli
from tests.support import copy_release, replace_file, run_in_vllm

DRIVERS = Path(__file__).parent / "drivers"


def read_source(version, path):
    return (fetch_release(version) / "vllm" / path).read_text()


def make_replacer(old, new, count=-1):
    """Return a function that replaces `old` with `new` in a text, and asserts that `old` occurs."""

    def replace_text(text):
        assert old in text
        return text.replace(old, new, count)

    return replace_text


def reformat_source(text):
    """Return `text` with different quotes and line breaks, and without comments."""
    return ast.unparse(ast.parse(text)) + "\n"


def reverse_keywords(text):
    tree = ast.parse(text)
    for node in ast.walk(tree):
        if isinstance(node, ast.Call):
            node.keywords.reverse()
    return ast.unparse(tree) + "\n"


def add_comments(text):
    return text.replace("(\n", "(  # causal=True, device='cuda'\n").replace("\n\n", "\n# note\n\n")


def convert_to_crlf(text):
    return text.replace("\n", "\r\n")


EQUIVALENT_REWRITES = (reformat_source, reverse_keywords, add_comments, convert_to_crlf)


def plan_modified_release(patch, version, path, directory, *transforms):
    """Apply `transforms` to the file `path` in a copy of vLLM `version`, and plan `patch` on it."""
    root = copy_release(version, directory)
    text = read_source(version, path)
    for transform in transforms:
        text = transform(text)
    replace_file(root / "vllm" / path, text)
    return plan(patch, root)


def normalize_source(text):
    """Return the lines of `text` with keywords sorted, and strings that contain spaces emptied."""
    tree = ast.parse(text)
    for node in ast.walk(tree):
        if isinstance(node, ast.Call):
            node.keywords.sort(key=lambda keyword: keyword.arg or "")
        elif isinstance(node, ast.Constant) and " " in str(node.value):
            node.value = ""
    return ast.unparse(tree).splitlines()


def assert_drift(planned, path, *fragments):
    """Assert that `planned` is drift, and that its reason contains `path` and all `fragments`."""
    assert planned.status == "drift", planned.reason
    for fragment in (f"vllm/{path}", "found", *fragments):
        assert fragment in planned.reason, planned.reason


def run_stock_and_patched(patch, version, driver, paths, directory, **other_variants):
    """Apply `patch`, run `driver`, and return its results for "stock" and "patched".

    Each value of `other_variants` is an additional variant, given as `{path: text}`.
    """
    root = copy_release(version, directory / "release")
    run_cli("apply", "--path", root, "--only", patch)
    variants = {
        "stock": {path: read_source(version, path) for path in paths},
        "patched": {path: (root / "vllm" / path).read_text() for path in paths},
        **other_variants,
    }
    for name, files in variants.items():
        for path, text in files.items():
            (directory / name / path).parent.mkdir(parents=True, exist_ok=True)
            (directory / name / path).write_text(text)
    process = run_in_vllm(
        version, root, DRIVERS / driver, *(directory / name for name in variants), warm=True
    )
    return json.loads(process.stdout.splitlines()[-1])
