"""Tests for the check that `kpatch verify` runs for kimi-requests."""

import pytest

from .agent import DRIVER


def test_check_passes(server):
    assert "as it was written" in server.call_worker("run_check", module="kimi.checks.requests")


@pytest.mark.parametrize(
    "function_name",
    [
        "prompt.message_merging.merge_assistant_turns",
        "prompt.arguments.wrap_apply_chat_template",
        "prompt.escaping.ControlTokenMatcher.has_match",
        # On 0.22.1 and 0.24.0, the check's requests render correctly without their options.
        pytest.param("prompt.rendering.get_current_options", marks=pytest.mark.since("0.35.0")),
        "serving.responses.request.get_current_options",
        "prompt.thinking.set_thinking_argument",
        "serving.chat.request.normalize_request",
        "serving.responses.request.normalize_request",
        "serving.messages.request.normalize_request",
    ],
)
def test_check_fails_with_stubbed_function(server, function_name):
    assert server.run_in_server(
        DRIVER, "run_check_with_stub", function_name=function_name
    ).startswith("failed: ")
