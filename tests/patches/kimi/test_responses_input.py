"""Test /v1/responses inputs that consist only of items that normalization omits."""

from pathlib import Path

import pytest

DRIVER = Path(__file__).with_name("responses_driver.py")
EMPTY_REASONING = {"type": "reasoning", "id": "rs_1", "summary": []}


@pytest.mark.parametrize("fields", [{}, {"instructions": "Answer in Dutch."}])
@pytest.mark.parametrize(
    "items", [[EMPTY_REASONING], [EMPTY_REASONING, {**EMPTY_REASONING, "encrypted_content": "x"}]]
)
def test_accepts_only_empty_reasoning(server, items, fields):
    body = {"input": items, **fields}
    result = server.run_in_server(DRIVER, "post_response", body=body, output="Hm.</think>Hi")
    assert result["status"] == 200, result["body"]
    assert result["body"]["output"][-1]["content"][0]["text"] == "Hi"
