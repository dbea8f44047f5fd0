"""No request stops the engine, with kimi-strict-tools or with kimi-parsers alone."""

import contextlib
import json
import resource
from pathlib import Path

import pytest

from tests.harness.real_engine import HttpStatusError, RealEngine
from tests.patches.hooks.next_releases import replace_pattern
from tests.patches.kimi.on_engine.builders import (
    FORMAT,
    PARIS,
    TOOLS,
    build_json_format,
    build_tool,
    format_call,
    format_section,
    get_calls,
    map_concurrently,
    patch_release,
    send_all_variants,
)

pytestmark = pytest.mark.long

TOOL_PARSER = ("--tool-call-parser=kimi_k2", "--enable-auto-tool-choice")
GUIDANCE_FORMAT = build_json_format({"type": "integer", "multipleOf": 5})
# Validation accepts this schema for outlines, but the engine uses the backend that it already has.
OUTLINES_FORMAT = build_json_format(
    {
        "type": "object",
        "properties": {"a": {"type": "integer", "minimum": 2, "maximum": 1}},
        "patternProperties": {"b": {"type": "null"}},
    }
)
PARSERS_ONLY_CONFIGS = {
    "async": ("0.19.1", [], {}),
    "sync": ("0.24.0", ["--no-async-scheduling"], {}),
    "no-reasoning-parser": ("0.18.0", [], {"parsers": TOOL_PARSER}),
}


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(name, marks=pytest.mark.xdist_group(f"parsers-only-{name}"))
        for name in PARSERS_ONLY_CONFIGS
    ],
)
def parsers_only_engine(request, tmp_path_factory):
    version, flags, options = PARSERS_ONLY_CONFIGS[request.param]
    root = patch_release(version, tmp_path_factory.mktemp(request.param), "kimi-parsers")
    with RealEngine(version, root, *flags, drafts=4, slow=True, **options) as engine:
        yield engine


def generate_past_eos(engine, content, **request):
    """Return responses with EOS at each position of a step, followed by varied draft tokens."""

    def send_variant(seed):
        output = f"{'x' * seed}</think>{content}{'[EOS]' * (seed % 3)}<|im_end|> and more"
        options = {"manner": {"draft_error_rate": 0.2 * (seed % 2), "seed": seed}, "max_tokens": 90}
        return engine.send_request(output, stream=seed > 5, ignore_eos=True, **options, **request)

    responses = map_concurrently(send_variant, range(12))
    assert {response["finish_reason"] for response in responses} == {"length"}
    return responses


def check_schema_with_ignore_eos(engine):
    for actual in generate_past_eos(engine, PARIS, response_format=FORMAT):
        assert actual["content"].startswith(PARIS)


def check_guidance_rejected(engine):
    with pytest.raises(HttpStatusError, match=r"(?i)guidance") as error:
        engine.send_request("Hm.</think>5", response_format=GUIDANCE_FORMAT)
    assert error.value.status == 400


def check_compile_error_isolated(engine):
    assert send_all_variants(engine, f"</think>{PARIS}", response_format=FORMAT)[1] == PARIS
    has_every_backend = engine.version >= (0, 35)
    with contextlib.nullcontext() if has_every_backend else pytest.raises(HttpStatusError):
        engine.send_request("Hm.</think>{}", response_format=OUTLINES_FORMAT, max_tokens=20)
    assert send_all_variants(engine, f"</think>{PARIS}", response_format=FORMAT)[1] == PARIS


WITH_CHECKS = pytest.mark.parametrize(
    "check", [check_guidance_rejected, check_schema_with_ignore_eos, check_compile_error_isolated]
)


@WITH_CHECKS
def test_kimi_parsers_alone(parsers_only_engine, check):
    check(parsers_only_engine)
    assert parsers_only_engine.is_healthy


@WITH_CHECKS
def test_with_strict_tools(engine, check):
    check(engine)
    assert engine.is_healthy


@pytest.mark.parametrize("version", ["0.31.0", "0.32.0", "0.36.0"])
def test_grammar_exception_fails_only_its_request(version, tmp_path):
    root = patch_release(version, tmp_path, "kimi-parsers")
    replacement = r"        assert self.num_processed_tokens < 40\n\g<0>"
    pattern = r"        self\.matcher\.fill_next_token_bitmask"
    replace_pattern(root, "v1/structured_output/backend_xgrammar.py", pattern, replacement)
    with RealEngine(version, root, drafts=4) as engine:
        for length in range(40, 45):
            with pytest.raises(HttpStatusError) as error:
                engine.send_request(
                    f'</think>{{"city": "{"~ " * length}"}}', response_format=FORMAT
                )
            assert error.value.status == 500
        assert send_all_variants(engine, f"</think>{PARIS}", response_format=FORMAT)[1] == PARIS


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_tool_call_with_ignore_eos(engine, choice):
    for actual in generate_past_eos(engine, format_section(), tools=TOOLS, tool_choice=choice):
        assert get_calls(actual) == [("weather", {"city": "Paris"})]


def test_stop_token_ids_end_constrained_response(engine):
    with engine.open_url("/tokenize", {"model": "kimi", "prompt": "~"}) as response:
        stop_ids = json.load(response)["tokens"]
    output = "Hm.</think>" + format_section() + "a~b"
    actual = send_all_variants(engine, output, tools=TOOLS, stop_token_ids=stop_ids)
    assert actual[1].rstrip("~") == "a"
    actual = send_all_variants(
        engine, f"</think>{PARIS}~a", response_format=FORMAT, stop_token_ids=stop_ids
    )
    assert actual[1].rstrip("~") == PARIS


@contextlib.contextmanager
def limit_memory(pid, extra_bytes):
    pages = int(Path(f"/proc/{pid}/statm").read_text().split()[5])
    original_limits = resource.prlimit(pid, resource.RLIMIT_DATA)
    resource.prlimit(
        pid,
        resource.RLIMIT_DATA,
        (pages * resource.getpagesize() + extra_bytes, original_limits[1]),
    )
    try:
        yield
    finally:
        resource.prlimit(pid, resource.RLIMIT_DATA, original_limits)


def test_huge_tools_under_memory_limit(engine):
    choices = [{"anyOf": [{"required": [f"a{n}"]}, {"required": [f"b{n}"]}]} for n in range(30)]
    engine.send_request("</think>Hi", tools=TOOLS)  # load the vocabulary before the limit applies
    with limit_memory(engine.pids[0], 300 << 20), limit_memory(engine.pids[1], 300 << 20):
        for tools in (
            [build_tool(f"f{n}", {}) for n in range(20_000)],
            [build_tool("f", {"enum": [0] * 2**21})],
        ):
            with pytest.raises(HttpStatusError, match="Send fewer or smaller tools") as error:
                engine.send_request("Hm.", tools=tools)
            assert error.value.status == 400
        output, tools = (
            f"</think>{format_section(format_call('f'))}",
            [build_tool("f", {"allOf": choices})],
        )
        assert get_calls(engine.send_request(output, tools=tools)) == [("f", {"city": "Paris"})]
    assert engine.is_healthy


def test_malformed_tag_fails_only_its_request(engine):
    with pytest.raises(HttpStatusError):
        engine.send_request(
            "Hm.", structured_outputs={"structural_tag": '{"kpatch": 1, "format": 5}'}
        )
    assert engine.is_healthy
