"""Tests for the environment variables that choose the package index."""

import pytest

from kpatch.environment.pip import fetch_latest_version


@pytest.mark.parametrize("prefix", ["", "company-index="])
def test_uses_default_index_of_uv(tmp_path, monkeypatch, prefix):
    index = tmp_path / "a=b"
    (index / "vllm").mkdir(parents=True)
    (index / "vllm/index.html").write_text('<a href="vllm-9.1-py3-none-any.whl">vllm</a>')
    for name in ("PIP_INDEX_URL", "PIP_EXTRA_INDEX_URL", "PIP_NO_INDEX"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("kpatch.environment.pip._PYTHON_VERSIONS", ("3.12",))
    monkeypatch.setenv("UV_DEFAULT_INDEX", f"{prefix}file://{index}")
    assert fetch_latest_version("vllm") == "9.1"
