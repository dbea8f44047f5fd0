"""Tests for the segment cache. It requires cachetools, which vLLM's environment provides."""

import gc
import random
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest
from vllm._kpatch.kimi.runtime.tokenizer.cache import SegmentCache


def test_isolates_scopes():
    cache = SegmentCache(10_000)
    cache.add_segments("one", {"text": (1, 2), "": ()})
    assert cache.get_segments("one", ["text", "", "other"]) == {"text": (1, 2), "": ()}
    assert cache.get_segments("two", ["text"]) == {}


def test_evicts_least_recently_used_segment():
    cache = SegmentCache(5_000)
    a, b, c = (letter * 1500 for letter in "abc")
    cache.add_segments(0, {a: (1,), b: (2,)})
    cache.get_segments(0, [a])
    cache.add_segments(0, {c: (3,)})
    assert set(cache.get_segments(0, [a, b, c])) == {a, c}


def test_oversized_segment_evicts_nothing():
    cache = SegmentCache(5_000)
    cache.add_segments(0, {"small": (1,), "x" * 5_000: (2,)})
    assert cache.get_segments(0, ["small", "x" * 5_000]) == {"small": (1,)}


@pytest.mark.parametrize("text", ["", "word " * 200, "中🙂" * 200], ids=["tiny", "ascii", "wide"])
def test_allocated_memory_stays_within_limit(text):
    cache, peak_bytes = SegmentCache(500_000), 0
    gc.collect()
    tracemalloc.start()
    for index in range(5_000):
        cache.add_segments(
            (cache, index.to_bytes(32, "big")), {f"{index}{text}": (7,) * (len(text) // 4 + 1)}
        )
        peak_bytes = max(peak_bytes, tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert 250_000 < peak_bytes <= 500_000


def test_concurrent_access_preserves_entries_and_size():
    cache = SegmentCache(20_000)

    def access_cache(seed):
        rng = random.Random(seed)
        for _ in range(1500):
            scope, numbers = rng.randrange(2), rng.sample(range(10, 70), 5)
            for segment, ids in cache.get_segments(scope, map(str, numbers)).items():
                assert ids == (scope, int(segment))
            cache.add_segments(scope, {str(number): (scope, number) for number in numbers})

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(6) as pool:
            list(pool.map(access_cache, range(6)))
    finally:
        sys.setswitchinterval(interval)
    single_entry_cache = SegmentCache(20_000)
    single_entry_cache.add_segments(0, {"10": (0, 10)})
    entry_count = sum(len(cache.get_segments(scope, map(str, range(10, 70)))) for scope in range(2))
    assert cache.size == entry_count * single_entry_cache.size > 20_000 - single_entry_cache.size
