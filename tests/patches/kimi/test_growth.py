"""Test that the cost of a request, a schema or a model output grows linearly with its size."""

from pathlib import Path

import pytest

from kpatch.patches.kimi.checks.harness.asgi_client import PATHS
from tests.support import RELEASES

from .growth.shapes import SHAPES, build_request

DRIVER = Path(__file__).with_name("growth") / "in_server.py"
CASES = [
    (model_format, api, name)
    for model_format in ("k2", "k3")
    for name, shape in SHAPES.items()
    if model_format in shape.formats
    for api in shape.apis
]

# The measured code is the same on every release, so only the newest release is tested.
pytestmark = pytest.mark.parametrize(
    "version",
    [pytest.param(RELEASES[-1], marks=pytest.mark.xdist_group(f"kimi-{RELEASES[-1]}"))],
    indirect=True,
)


@pytest.fixture(scope="module")
def settings(server, tmp_path_factory):
    directory = str(tmp_path_factory.mktemp("model"))
    server.run_in_server(DRIVER, "write_k2_model", directory=directory)
    return {"k2": {"model": directory}, "k3": {"k3": {}}}


@pytest.mark.parametrize(("model_format", "api", "name"), CASES)
def test_cost_is_linear(server, settings, model_format, api, name):
    shape = SHAPES[name]
    sizes = {"warm_up": shape.size, "small": shape.size, "large": shape.size * 10}
    requests = {
        key: {"path": PATHS[api], **build_request(shape, api, model_format, size)}
        for key, size in sizes.items()
    }
    violations = server.run_in_server(
        DRIVER,
        "find_violations",
        settings[model_format],
        max_total_ratio=shape.max_total_ratio,
        **requests,
    )
    assert not violations, "\n".join(violations)
