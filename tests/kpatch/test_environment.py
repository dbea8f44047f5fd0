"""Tests for boolean environment variables and version comparison."""

import pytest

from kpatch.env_flags import is_env_enabled
from kpatch.environment.tested_releases import RELEASES, get_untested_warnings, parse_version

pytestmark = pytest.mark.quick


@pytest.mark.parametrize("value", ["1", "true", "auto", "", "0", "false", " False ", "no", "OFF"])
def test_parses_boolean_variable(monkeypatch, value):
    monkeypatch.setenv("KPATCH_DEBUG", value)
    assert is_env_enabled("KPATCH_DEBUG") == (value in ("1", "true"))
    assert is_env_enabled("KPATCH_DEBUG", default=True) == (value in ("1", "true", "auto", ""))


def test_sorts_versions():
    expected = ["unknown", "0.9.2", "0.36.1.dev7", "0.36.1rc1.dev40+gab", "0.36.1rc1", "0.36.1"]
    assert sorted(set(expected), key=parse_version) == expected
    assert parse_version("0.36.0+rocm700") == parse_version("0.36.0")


def test_warns_only_for_newer_release():
    newest = RELEASES[-1]
    for version in (newest, f"{newest}+rocm700", f"{newest}.post1", "0.17.0", "unknown"):
        assert get_untested_warnings(version) == []
    assert "is newer than" in get_untested_warnings("9.0.0rc1.dev4")[0]
