"""The passes over a prompt's token ids give the results and errors of vLLM's expressions."""

import pickle
from array import array

import msgspec
import pytest
from vllm._kpatch.kimi.runtime.tokenizer.id_arrays import PackedIds, get_id_range, pack_ids


@pytest.mark.parametrize("count", [1, 5000])
@pytest.mark.parametrize("value", [0, 9, 163_839, -1, 2**31 - 1, 2**31, 2**32, 2**70, 1.5])
def test_matches_stock_expressions(count, value):
    ids = [*range(5, 5 + count), value, 7]
    assert get_id_range(ids) == get_id_range(tuple(ids)) == (min(ids), max(ids))
    try:
        expected = bytes(array("i", ids))
    except (OverflowError, TypeError) as error:
        with pytest.raises(type(error)):
            pack_ids(ids)
    else:
        assert bytes(pack_ids(ids)) == expected


def build_packed_ids():
    parts = [(ids, bytes(pack_ids(ids))) for ids in ([7, 300], [], [5])]
    return PackedIds.concatenate(parts)


@pytest.mark.parametrize(
    "statement",
    [
        *("pass", "ids[0] = 900", "del ids[1]", "ids += [1]", "ids *= 2", "ids.append(900)"),
        *("ids.extend([1])", "ids.insert(0, 1)", "ids.pop()", "ids.remove(300)", "ids.reverse()"),
        *("ids.sort()", "ids.clear(); list.append(ids, 1)"),
    ],
)
def test_packed_ids_follow_modification(statement):
    ids, expected = build_packed_ids(), [7, 300, 5]
    for target in (ids, expected):
        exec(statement, {"ids": target})
    assert bytes(pack_ids(ids)) == array("i", expected).tobytes()
    assert get_id_range(ids) == (min(expected), max(expected))


def test_packed_ids_serialize_as_list():
    ids = build_packed_ids()
    assert msgspec.msgpack.encode(ids) == msgspec.msgpack.encode([7, 300, 5])
    assert pickle.dumps(pickle.loads(pickle.dumps(ids))) == pickle.dumps([7, 300, 5])
