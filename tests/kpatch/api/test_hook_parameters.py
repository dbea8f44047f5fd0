"""Test that hooks still work after vLLM renames or reorders parameters."""

import asyncio
import inspect

import pytest

from kpatch.api.hooks.declared import around
from kpatch.testing import plan_snippets

pytestmark = pytest.mark.quick

PATCH = """
"A hook."
from kpatch.api.hooks import Before, Decorate, Hook, Shape

edits = Decorate("print"), Before("return request.id", "print(request.request, request=request)")
shape = Shape("a:serve", *edits, takes=("request: Request", "limit"))
HOOKS = (Hook("one", (shape,), why="", remove_when=""),)
"""


def plan_hook(directory, parameters, name):
    (directory / "one.py").write_text(PATCH)
    source = f"def serve({parameters}):\n    return {name}.id\n"
    return plan_snippets(directory / "one.py", {"vllm/a.py": source})


@pytest.mark.parametrize("parameters", ["limit, job: Request", "n: int, *, job: 'Request', limit"])
def test_finds_renamed_parameter_by_annotation(tmp_path, parameters):
    text = plan_hook(tmp_path, parameters, "job").text("a.py")
    assert '@print(request="job")' in text
    assert "print(job.request, request=job)" in text


def test_matches_parameter_by_name(tmp_path):
    assert "@print\n" in plan_hook(tmp_path, "request: Other, limit", "request").text("a.py")


@pytest.mark.parametrize(
    ("parameters", "missing"),
    [
        ("limit, job: Other", "request"),
        ("limit, job: Request, parent: Request", "request"),
        ("limit: Request, job", "request"),
        ("max_count, job: Request", "limit"),
    ],
)
def test_missing_or_ambiguous_parameter_drifts(tmp_path, parameters, missing):
    result = plan_hook(tmp_path, parameters, "job")
    assert result.status == "drift"
    assert f"expected the parameter `{missing}`" in result.reason


@around
def double_size(call):
    return call(size=2 * call["size"]), call.with_defaults(size=0)


def test_around_overrides_renamed_argument():
    @double_size(size="length")
    def get_arguments(new, length, *rest, unit="m", **more):
        return new, length, rest, unit, more

    assert get_arguments("a", 3, 4, unit="km", z=1) == (
        ("a", 6, (4,), "km", {"z": 1}),
        ("a", 0, (4,), "m", {"z": 1}),
    )
    assert get_arguments(length=1, new="b")[0] == ("b", 2, (), "m", {})


def test_around_preserves_coroutine_function():
    @around
    def forward_call(call):
        return call()

    @forward_call
    async def get_size(size=5):
        return size

    assert inspect.iscoroutinefunction(get_size)
    assert asyncio.run(get_size()) == 5
