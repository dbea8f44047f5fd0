"""The narrowed validation of /v1/responses input gives the same items and errors as vLLM's."""

import random
from pathlib import Path

DRIVER = Path(__file__).with_name("validation_driver.py")
TEXT = [{"type": "input_text", "text": "Hi"}]
IMAGE = [{"type": "input_image", "image_url": "data:,"}]
OUTPUT = [{"type": "output_text", "text": "Hi", "annotations": []}]
ITEMS = [
    {"role": "user", "content": "Hi"},
    *({"type": "message", "role": "user", "content": content} for content in ("Hi", TEXT, IMAGE)),
    {"type": "message", "role": "assistant", "content": "Hi"},
    {"type": "message", "role": "assistant", "content": OUTPUT, "id": "m", "status": "completed"},
    {"type": "reasoning", "id": "r", "summary": [{"type": "summary_text", "text": "Hm"}]},
    {"type": "function_call", "call_id": "c", "name": "read", "arguments": "{}"},
    *({"type": "function_call_output", "call_id": "c", "output": out} for out in ("Ok", TEXT)),
    {"type": "custom_tool_call", "call_id": "c", "name": "patch", "input": "x"},
    {"type": "custom_tool_call_output", "call_id": "c", "output": "Ok"},
    {"type": "item_reference", "id": "m"},
]


def generate_item(rng):
    item = dict(rng.choice(ITEMS))
    match rng.randrange(10):
        case 0:
            del item[rng.choice(list(item))]
        case 1:
            item[rng.choice(list(item))] = rng.choice([None, 1, [], {}, "message"])
        case 2 | 3:
            item |= rng.choice([{"id": "i"}, {"id": "i", "status": "completed"}, {"extra": 1}])
    return item


def test_narrowed_validation_matches_stock(server):
    rng = random.Random(0)
    inputs = [[generate_item(rng) for _ in range(rng.randint(1, 4))] for _ in range(80)]
    expected, actual, validator_count = server.run_in_server(
        DRIVER, "compare_validators", inputs=inputs
    )
    assert actual == expected
    assert 5 < sum(result.startswith("['error'") for result in expected) < 60
    assert validator_count == 7
