"""`copy_stats` returns the same result as `copy.copy`."""

import copy
from dataclasses import field, make_dataclass
from unittest import mock

import pytest

from kpatch.patches.kimi.runtime.serving.request_stats import copy_stats

pytestmark = pytest.mark.quick


@pytest.mark.parametrize(
    ("has_slots", "field_options", "is_fast"),
    [
        (True, {}, True),
        (False, {}, False),
        (True, {"init": False}, False),
        (True, {"kw_only": True}, False),
    ],
)
def test_copies_every_field(has_slots, field_options, is_fast):
    fields = ["count", "start_time", ("end_time", float, field(default=0.0, **field_options))]
    stats = make_dataclass("Stats", fields, slots=has_slots)(1, 2.0)
    stats.end_time = 3.0
    with mock.patch.object(copy, "copy", wraps=copy.copy) as slow_copy:
        duplicate = copy_stats(stats)
    assert duplicate == stats
    assert duplicate is not stats
    assert slow_copy.called != is_fast


def test_disabled_stats_stay_none():
    assert copy_stats(None) is None
