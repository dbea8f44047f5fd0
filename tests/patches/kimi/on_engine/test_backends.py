"""Tools are constrained under any backend, and that backend still handles response formats."""

import pytest

from kpatch.patches.kimi.checks.harness.builders import APIS
from tests.harness.real_engine import RealEngine
from tests.patches.kimi.on_engine.builders import (
    FORMAT,
    PARIS,
    TOOLS,
    format_call,
    format_section,
    patch_release,
    send_all_variants,
)
from tests.patches.kimi.on_engine.test_error_isolation import generate_past_eos

pytestmark = pytest.mark.long


@pytest.mark.parametrize(("version", "backend"), [("0.19.1", "guidance"), ("0.31.0", "outlines")])
def test_tools_and_formats_on_one_server(tmp_path, version, backend):
    root = patch_release(version, tmp_path, "kimi-strict-tools")
    flag, environment = (
        f"--structured-outputs-config.backend={backend}",
        {"KPATCH_STRICT_TOOLS": "1"},
    )
    with RealEngine(version, root, flag, drafts=3, env=environment) as engine:
        invalid_output = "Hm.</think>" + format_section(format_call(arguments="5\0" + PARIS))
        for choice in ("auto", "required"):
            actual = send_all_variants(
                engine, invalid_output, APIS, tools=TOOLS, tool_choice=choice
            )
            assert actual == ("Hm.", None, [("weather", {"city": "Paris"})])
            actual = send_all_variants(engine, f"Hm.</think>No\0{PARIS}", response_format=FORMAT)
            assert actual == ("Hm.", PARIS, [])
        for actual in generate_past_eos(engine, PARIS, response_format=FORMAT):
            assert actual["content"].startswith(PARIS)
