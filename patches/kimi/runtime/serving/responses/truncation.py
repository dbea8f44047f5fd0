"""Implement `truncation: "auto"` by dropping the oldest turns. vLLM would drop tokens."""

import bisect
import dataclasses
import itertools
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, cast

from kpatch.api.hooks.declared import Call, around

from ...prompt.fields import filter_dicts
from ...prompt.tool_results import pair_results
from ...request_context import get_current_server_config
from ...surface.requests import ResponsesTokenizeParams

Message = dict[str, Any]

# The tokens reserved for the response, as fractions of the context length. The maximum keeps the
# history of a client that sets `max_output_tokens` to the whole context length.
_DEFAULT_OUTPUT_FRACTION = 1 / 16
_MAX_OUTPUT_FRACTION = 1 / 2
_IMAGE_TYPES = ("input_image", "image_url")
_ESTIMATED_IMAGE_TOKENS = 4200  # K2.5 scales an image down to about 4,096 tokens
_INTERPOLATION_STEPS = 4


@around
async def truncate_history(render: Call) -> Any:
    """Decorate `render_chat_async`, so that a Responses prompt leaves room for the output."""
    params: ResponsesTokenizeParams | None = render["tok_params"]
    if not (
        params
        and params.truncate_prompt_tokens is not None
        and params.max_output_tokens_param == "max_output_tokens"  # only in /v1/responses
        and (context_length := params.max_total_tokens)
        and get_current_server_config(render["self"]).mode.model_format
    ):
        return await render()
    output_tokens = params.max_output_tokens or context_length * _DEFAULT_OUTPUT_FRACTION
    limit = context_length - max(int(min(output_tokens, context_length * _MAX_OUTPUT_FRACTION)), 1)
    (messages,) = render["conversations"]
    renderer = _PromptRenderer(render, limit)
    if (token_count := await renderer.count_tokens(messages)) > limit:
        messages = await _drop_oldest_turns(messages, token_count, limit, renderer.count_tokens)
    result = await renderer.render(messages)
    if (token_count := _get_token_count(result)) >= context_length:
        raise ValueError(
            f"This model's maximum context length is {context_length} tokens, but the prompt has "
            f'{token_count} after `truncation: "auto"`, which keeps the instructions, the tools '
            "and the last turn. Shorten one of them."
        )
    return result


class _PromptRenderer:
    """Renders messages without vLLM's length limit, and reuses the last result that fits."""

    def __init__(self, render: Call, limit: int) -> None:
        self._render, self._limit = render, limit
        self._params = dataclasses.replace(
            cast(Any, render["tok_params"]), max_total_tokens=None, truncate_prompt_tokens=None
        )
        self._cached_messages: list[Message] | None = None
        self._cached_result: Any = None

    async def render(self, messages: list[Message], **options: object) -> Any:
        if messages is self._cached_messages:
            return self._cached_result
        return await self._render(conversations=[messages], tok_params=self._params, **options)

    async def count_tokens(self, messages: list[Message]) -> int:
        """Return the prompt's length, or an estimate if it has images and is clearly short enough.

        A trial must not put an image in vLLM's multimodal cache: the cache would record it as sent
        to the engine, and omit its data from the real prompt.
        """
        image_count = sum(sum(map(_is_image, _get_parts(message))) for message in messages)
        if not image_count:
            result = await self.render(messages)
            if (token_count := _get_token_count(result)) <= self._limit:
                self._cached_messages, self._cached_result = messages, result
            return token_count
        text_tokens = _get_token_count(await self.render(list(map(_remove_images, messages))))
        estimate = text_tokens + image_count * _ESTIMATED_IMAGE_TOKENS
        # Before 0.20 the cache cannot be bypassed, so the estimate decides.
        if text_tokens <= self._limit < estimate and "skip_mm_cache" in self._render.arguments:
            return _get_token_count(await self.render(messages, skip_mm_cache=True))
        return estimate


async def _drop_oldest_turns(
    messages: list[Message],
    token_count: int,
    limit: int,
    count_tokens: Callable[[list[Message]], Awaitable[int]],
) -> list[Message]:
    """Drop the fewest turns that bring `token_count` down to `limit`, or all that can be dropped.

    The search interpolates by the turns' sizes in characters, which usually takes a few renders,
    and then bisects, which bounds their number.
    """
    turn_indexes = _assign_turns(messages)
    sizes: dict[int, int] = {}
    for message, turn_index in zip(messages, turn_indexes, strict=True):
        if turn_index is not None:
            sizes[turn_index] = sizes.get(turn_index, 0) + len(repr(_remove_images(message)))
    if not sizes:
        return messages
    starts = [*sizes, len(messages)]
    dropped_sizes = [0, *itertools.accumulate(sizes.values())]

    def select_messages(drop_count: int) -> list[Message]:
        pairs = zip(messages, turn_indexes, strict=True)
        return [message for message, turn in pairs if turn is None or turn >= starts[drop_count]]

    # Dropping `low` turns is too few, and dropping `high` turns is enough.
    low, low_tokens, high = 0, token_count, len(sizes)
    selected = select_messages(high)
    high_tokens, step_count = await count_tokens(selected), 0
    while high - low > 1 and high_tokens <= limit:
        middle = (low + high) // 2
        if (step_count := step_count + 1) <= _INTERPOLATION_STEPS:
            fraction = (low_tokens - limit) / (low_tokens - high_tokens)
            size = dropped_sizes[low] + fraction * (dropped_sizes[high] - dropped_sizes[low])
            middle = bisect.bisect_left(dropped_sizes, size, low + 1, high - 1)
        candidate = select_messages(middle)
        if (token_count := await count_tokens(candidate)) > limit:
            low, low_tokens = middle, token_count
        else:
            high, high_tokens, selected = middle, token_count, candidate
    return selected


def _assign_turns(messages: Sequence[Message]) -> list[int | None]:
    """Return for each message the index at which its turn starts, or None if it must be kept.

    A turn is a user message and all that answers it. After the last user message, each step of the
    tool loop (an assistant's messages, and the results of its calls) is a separate turn. System
    and developer messages, the last user message and the step that follows it last are kept.
    """
    roles = [message.get("role") for message in messages]
    last_user = max((index for index, role in enumerate(roles) if role == "user"), default=-1)
    step_indexes: list[int | None] = []
    turn_by_step: dict[int | None, int] = {}
    pairs = pair_results(messages, infers_unknown_ids=False)
    required_steps: set[int] = set()
    turn_start = step_start = 0
    for index, role in enumerate(roles):
        if role in ("system", "developer") or index == last_user:
            step_indexes.append(None)
            continue
        if role == "user":
            turn_start = step_start = index
        elif role == "assistant" and roles[index - 1 : index] != ["assistant"]:
            step_start, required_steps = index, set()
        step = pairs[index].turn_index if index in pairs else step_start
        step_indexes.append(step)
        turn_by_step.setdefault(step, step if step > last_user else turn_start)
        if index > last_user:
            required_steps.add(step)
    return [None if step in required_steps else turn_by_step.get(step) for step in step_indexes]


def _get_token_count(result: Any) -> int:
    _, (prompt,) = result
    return len(prompt["prompt_token_ids"])


def _get_parts(message: Message) -> list[dict[str, Any]]:
    return filter_dicts(message.get("content"))


def _is_image(part: dict[str, Any]) -> bool:
    return part.get("type") in _IMAGE_TYPES


def _remove_images(message: Message) -> Message:
    if not any(map(_is_image, parts := _get_parts(message))):
        return message
    empty_text = {"type": "text", "text": ""}
    return {**message, "content": [empty_text if _is_image(part) else part for part in parts]}
