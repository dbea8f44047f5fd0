import logging

import pytest


@pytest.fixture(autouse=True)
def fallback_guard(request, caplog, monkeypatch):
    """Assert that only tests named `falls_back` use the grammar for any JSON object.

    That fallback accepts every valid value, so a test of valid values would pass without testing.
    """
    monkeypatch.setattr(logging.getLogger("vllm"), "propagate", True)
    caplog.set_level(logging.WARNING, "vllm")
    yield
    fallback_warnings = [
        record.getMessage()
        for record in caplog.get_records("call")
        if "any JSON" in record.getMessage()
    ]
    assert bool(fallback_warnings) == ("falls_back" in request.node.name), fallback_warnings
