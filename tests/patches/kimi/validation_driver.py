"""A function for `run_in_server` that validates /v1/responses inputs with and without the hook."""

import copy
import hashlib
import re
from collections.abc import Iterator
from types import SimpleNamespace

from pydantic import BaseModel
from vllm._kpatch.kimi.runtime.request_context import open_request_context
from vllm._kpatch.kimi.runtime.serving.responses import input_validation
from vllm.entrypoints.openai.responses.protocol import ResponsesRequest

KIMI_SERVER = SimpleNamespace(mode=SimpleNamespace(model_format="kimi"))


def describe_value(value):
    """Return `value` with the class of each model, and with each lazy iterator consumed."""
    if isinstance(value, BaseModel):
        return [type(value).__name__, sorted(value.model_fields_set), describe_value(dict(value))]
    if isinstance(value, dict):
        return [[key, describe_value(item)] for key, item in value.items()]
    if isinstance(value, list | Iterator):
        return [type(value).__name__, *map(describe_value, value)]
    return repr(value)


def validate_input(items):
    try:
        # FastAPI validates with `from_attributes`.
        body = {"input": copy.deepcopy(items)}
        result = describe_value(ResponsesRequest.model_validate(body, from_attributes=True).input)
    except Exception as error:
        result = ["error", type(error).__name__, str(error)]
    text = re.sub(r"[0-9a-f]{8,}", "", repr(result))  # generated ids and addresses
    return text[:2000] + hashlib.sha256(text.encode()).hexdigest()  # an error can have megabytes


def compare_validators(_, inputs):
    """Return the stock and narrowed results, and the number of narrowed validators that exist."""
    expected = list(map(validate_input, inputs))
    with open_request_context(KIMI_SERVER):
        actual = list(map(validate_input, inputs))
    return expected, actual, input_validation._build_validator.cache_info().currsize
