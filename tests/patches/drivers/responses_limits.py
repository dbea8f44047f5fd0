"""Send requests through vLLM's /v1/responses handler, and record the limits that the engine gets.

The engine, the prompt rendering and the tool call that causes a second turn are mocks.
"""

import asyncio
import sys
from unittest import mock

from variants import load_module, print_results
from vllm.entrypoints.openai.responses.protocol import ResponsesRequest
from vllm.platforms import current_platform

CONTEXT_LENGTH, PROMPT_LENGTH = 1000, 100
CASES = {
    "no limit": {},
    "server": {"server": 50},
    "server above the context": {"server": 5000},
    "request below the server": {"server": 50, "request": 20},
    "request above the server": {"server": 50, "request": 80},
    "platform": {"platform": 30},
    "second turn": {"server": 50, "turns": 2},
    "second turn, no limit": {"turns": 2},
}


async def record_limits(serving, server=None, request=None, platform=sys.maxsize, turns=1):
    recorded_limits = []

    async def generate_outputs(_, sampling_params, *args, **kwargs):
        recorded_limits.append(sampling_params.max_tokens)
        yield mock.Mock()

    async def consume_generator(request, sampling_params, generator, *args, **kwargs):
        async for _ in generator:
            pass

    engine, models = mock.MagicMock(errored=False, generate=generate_outputs), mock.MagicMock()
    models.model_config.max_model_len = CONTEXT_LENGTH
    defaults = {"max_tokens": server} if server else {}
    models.model_config.get_diff_sampling_param.return_value = defaults
    handler = serving.OpenAIServingResponses(
        engine, models, request_logger=None, chat_template=None, chat_template_content_format="auto"
    )
    handler._make_request = mock.AsyncMock(
        return_value=([], [{"prompt_token_ids": [1] * PROMPT_LENGTH}])
    )
    handler._process_inputs = mock.AsyncMock(return_value=(None, {}))
    handler.responses_full_generator = consume_generator
    context = mock.create_autospec(serving.HarmonyContext, instance=True)
    context.need_builtin_tool_call.side_effect = lambda: len(recorded_limits) < turns
    context.render_for_completion.return_value = [1] * 2 * PROMPT_LENGTH
    with (
        mock.patch.object(serving, "SimpleContext", return_value=context),
        mock.patch.object(type(current_platform), "get_max_output_tokens", return_value=platform),
    ):
        error = await handler.create_responses(
            ResponsesRequest(input="Hi", max_output_tokens=request)
        )
    assert error is None, error
    return recorded_limits


def run_variant(directory):
    load_module(directory, "entrypoints/openai/engine/serving.py")
    serving = load_module(directory, "entrypoints/openai/responses/serving.py")
    return {name: asyncio.run(record_limits(serving, **case)) for name, case in CASES.items()}


if __name__ == "__main__":
    print_results(run_variant)
