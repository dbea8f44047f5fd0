"""No schema stops the engine or delays other requests, and the caches have a size limit."""

import json
import threading
import time
from concurrent.futures import CancelledError
from unittest import mock

import pytest
from masking import CallHarness, build_tag, create_compiler, get_shared_compiler, wrap_in_object
from vllm._kpatch.kimi.runtime.grammar.tools import compiler, matchers

TEXT = {"type": "string"}
EXPONENTIAL_SCHEMA = {
    "allOf": [{"anyOf": [{"required": [f"a{n}"]}, {"required": [f"b{n}"]}]} for n in range(30)]
}


def build_reference_chain(length):
    steps = {
        str(n): {"type": "array", "items": {"$ref": f"#/$defs/{n + 1}"}} for n in range(length)
    }
    return {**wrap_in_object({"$ref": "#/$defs/0"}), "$defs": {**steps, str(length): TEXT}}


def is_cancelled():
    return False


@pytest.fixture
def conversions():
    """Records in `seen` the title of each converted schema. `callbacks` maps titles to hooks."""
    titles, convert = mock.MagicMock(seen=[], callbacks={}), compiler.build_argument_grammar

    def record_conversion(schema, add_cost):
        titles.seen.append(schema["title"])
        titles.callbacks.get(schema["title"], is_cancelled)()
        return convert(schema, add_cost)

    with mock.patch.object(compiler, "build_argument_grammar", record_conversion):
        yield titles


def test_long_reference_chain_is_enforced():
    assert CallHarness(build_reference_chain(350)).is_accepted('{"a": [[]]}')
    assert not CallHarness(build_reference_chain(350)).is_accepted('{"a": [[1]]}')


@pytest.mark.parametrize(
    "schema",
    [
        EXPONENTIAL_SCHEMA,
        build_reference_chain(1500),
        wrap_in_object({"prefixItems": [TEXT] * 1500}),
    ],
    ids=["exponential", "deep", "long tuple"],
)
def test_huge_grammar_falls_back(schema):
    assert CallHarness(schema).is_accepted('{"a": 1}')
    assert not CallHarness(schema).is_accepted("1")


def test_expensive_pattern_keeps_types_enforced(caplog):
    schema = {"properties": {"a": {**TEXT, "pattern": "^(.{1,999}){1,999}$"}, "b": TEXT}}
    text = json.dumps("a word " * 300)
    assert CallHarness(schema).is_accepted(f'{{"a": {text}, "b": ""}}')
    assert not CallHarness(schema).is_accepted(f'{{"a": {text}, "b": 1}}')
    assert "not enforced: its bounds, lengths and patterns" in caplog.text


def test_slow_mask_falls_back():
    call = CallHarness(wrap_in_object(TEXT))
    with mock.patch.object(matchers.time, "thread_time", side_effect=range(10**6)):
        assert call.is_accepted('{"a": 1}')
    assert not CallHarness(wrap_in_object(TEXT)).is_accepted('{"a": 1}')


def test_schemas_and_tool_sets_are_cached(conversions):
    tools = {f"f{index}": {**wrap_in_object(TEXT), "title": "same"} for index in range(30)}
    tools["costly"] = {**build_reference_chain(300), "title": "costly"}
    get_shared_compiler().compile_tool_set(build_tag(**tools), is_cancelled).result()
    assert get_shared_compiler().compile_tool_set(build_tag(**tools), is_cancelled).done()
    get_shared_compiler().compile_tool_set(
        build_tag(**tools, g={"title": "new"}), is_cancelled
    ).result()
    assert conversions.seen == ["same", "costly", "new"]


def test_large_sets_do_not_delay_small_set(conversions):
    def consume_time_slice():
        deadline = time.thread_time() + compiler._TIME_SLICE_SECONDS
        while time.thread_time() < deadline:
            pass

    release = threading.Event()
    conversions.callbacks |= {"slow": consume_time_slice, "hangs": lambda: release.wait(120)}
    tags = [build_tag(f={"title": "slow", "x": n}, g={"title": "hangs"}) for n in range(4)]
    large = [get_shared_compiler().compile_tool_set(tag, is_cancelled) for tag in tags]
    try:
        get_shared_compiler().compile_tool_set(
            build_tag(f={"title": "small"}), is_cancelled
        ).result(60)
        assert not any(future.done() for future in large)
    finally:
        release.set()
    assert all(future.result() for future in large)


def test_cancellation_stops_compilation(conversions):
    cancelled = threading.Event()
    conversions.callbacks["cancels"] = cancelled.set
    tag = build_tag(f={**EXPONENTIAL_SCHEMA, "title": "cancels"}, g={"title": "never"})
    with pytest.raises(CancelledError):
        get_shared_compiler().compile_tool_set(tag, cancelled.is_set).result()
    assert conversions.seen == ["cancels"]


def test_cache_size_is_limited(conversions):
    with mock.patch.object(compiler, "_CACHE_BYTES", 100_000):
        small = create_compiler()
        tags = [build_tag(f={"title": str(n), "x": "x" * 10_000}) for n in range(10)]
        for tag in [*tags, tags[-1], tags[0]]:
            small.compile_tool_set(tag, is_cancelled).result()
    assert conversions.seen == [*map(str, range(10)), "0"]


def test_expensive_matcher_is_evicted():
    CallHarness(wrap_in_object(TEXT))
    tools = (
        get_shared_compiler()
        .compile_tool_set(build_tag(f=wrap_in_object(TEXT)), is_cancelled)
        .result()
    )
    source = tools.arguments["f"].source
    assert tools.matchers.get_matcher(source)
    tools.matchers.add_cost(source, seconds=2)
    assert not tools.matchers.get_matcher(source)
