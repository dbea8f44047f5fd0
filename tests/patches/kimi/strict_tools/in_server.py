"""Functions that test_requests.py runs in the server process."""

import asyncio
import importlib
import os
from unittest import mock

from patches.kimi.checks.harness import asgi_client
from patches.kimi.checks.harness.fake_engine import Output

_RUNTIME = "vllm._kpatch.kimi.runtime.grammar"
FAULTS = {
    "tag": ("tools.requests._attach_tool_tag", lambda *_, **__: False),
    "environment": ("tools.requests.get_environment_level", lambda: 0),
    "schemas": ("tools.policy.ToolConstraint", None),
    "mask": (
        "tools.calls.ToolCallGrammar.fill_bitmask",
        lambda _, mask, index: mask[index].fill_(0),
    ),
    "early end": ("reasoning_gate.ReasoningGate._can_begin", lambda *_: True),
}


async def get_engine_constraint(served, api, body, variables):
    """Return the constraint that reaches the engine: a tool constraint, a type name, or None."""
    tags = importlib.import_module(f"{_RUNTIME}.tools.tag")
    served.core.set_script(Output("Hm.</think>"))
    with mock.patch.dict(os.environ, variables):
        status, text = await asgi_client.send_asgi_request(
            served.app, asgi_client.PATHS[api], {"model": "kimi", **body}
        )
    constraint = served.core.request.sampling_params.structured_outputs
    assert status == 200, text
    if tag := tags.get_tool_tag(constraint):
        return tags.parse_tag(tag)._asdict()
    extra_tag = (served.core.request.sampling_params.extra_args or {}).get(tags.TOOL_TAG_KEY)
    if extra_tag and constraint.json:
        return {"json or": tags.parse_tag(extra_tag)._asdict()}
    return constraint and ("json" if constraint.json else "structural tag")


async def send_request(served, api, body):
    return await asgi_client.send_asgi_request(
        served.app, asgi_client.PATHS[api], {"model": "kimi", **body}
    )


def is_tag_valid_for_xgrammar(served):
    """Return whether xgrammar can parse the last request's tag, as an unpatched engine must."""
    import xgrammar

    tag = served.core.request.sampling_params.structured_outputs.structural_tag
    return "functions." in str(xgrammar.Grammar.from_structural_tag(tag))


async def get_check_error(served, fault):
    """Run the check with the function for `fault` replaced, and return its error message."""
    from patches.kimi.checks.strict_tools import check

    target, replacement = FAULTS[fault]
    constraint_class = importlib.import_module(f"{_RUNTIME}.tools.tag").ToolConstraint
    replacement = replacement or (
        lambda names, *rest: constraint_class({n: {} for n in names}, *rest)
    )
    with mock.patch(f"{_RUNTIME}.{target}", replacement):
        try:
            await asyncio.to_thread(check)
        except AssertionError as error:
            return str(error)


async def get_outcome_after_exception(served, method):
    """Return how the last request ends in vLLM's manager if its grammar raises in `method`."""
    from vllm.v1.core.sched.utils import check_stop
    from vllm.v1.request import Request
    from vllm.v1.structured_output import StructuredOutputManager

    manager = StructuredOutputManager(served.config)
    request = Request.from_engine_core_request(served.core.request, None)
    manager.grammar_init(request)
    while (grammar := request.structured_output_request.grammar) is None:
        await asyncio.sleep(0.01)
    request_id, tokens = request.request_id, served.core.encode("</think>ab")
    with mock.patch(f"{_RUNTIME}.tools.calls.ToolCallGrammar.{method}", side_effect=KeyError):
        grammar.validate_tokens(tokens)
        is_accepted = grammar.accept_tokens(request_id, tokens)
        manager.grammar_bitmask({request_id: request}, [request_id], {})
        if is_accepted:
            grammar.rollback(1)
    if not (is_accepted and grammar.accept_tokens(request_id, [manager.tokenizer.eos_token_id])):
        return "rejected"
    request.append_output_token_ids(tokens)
    return check_stop(request, 10**6) and str(request.get_finished_reason())
