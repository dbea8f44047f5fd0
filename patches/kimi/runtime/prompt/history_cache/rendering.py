"""Render a conversation whose first chunks may be cached, by passing only the others to vLLM.

vLLM gets the messages before the first assistant turn, and those after the cached chunks, with a
separator before each chunk. The cached messages, text and token ids are then inserted into its
result. A request that fails in this form is rendered again in full, for vLLM's own error.
"""

import dataclasses
import functools
import itertools
import logging
from typing import Any, cast

from cachetools import LRUCache

from kpatch.api.hooks.declared import Call, around

from ...parsing.interface import ModelFormat
from ...request_context import RequestOptions, get_current_options, replace_template_arguments
from ...surface.history_cache import PromptLimits, TemplateParams
from ...surface.server import Renderer
from ...tokenizer import settings
from ...tokenizer.cache import get_process_cache
from ...tokenizer.cache_salt import SaltAwareTokenizer
from ...tokenizer.id_arrays import PackedIds
from .. import history_ids
from ..message_merging import Message
from ..scheduling import yield_if_long
from . import chunks, locality
from .entries import Entry, RenderedChunk, Summary, compute_contexts, iter_keys
from .separators import Section, Separator, UnsupportedFormatError
from .template_source import SOURCES_ARGUMENT, TemplateSources

logger = logging.getLogger(__name__)

Prompt = dict[str, Any]

# Any other field of the prompt can describe positions in it.
_PROMPT_FIELDS = {"type", "prompt_token_ids", "prompt", "cache_salt", "arrival_time"}


class HistoryCache:
    """Renders the conversations of one tokenizer."""

    def __init__(self, tokenizer: object, model_format: ModelFormat) -> None:
        self._tokenizer, self._model_format = tokenizer, model_format
        self._cache = get_process_cache()
        self._identity = object()  # not `self`, which the cache would keep alive
        self._is_correct = LRUCache[str, bool](maxsize=64)
        """By `_describe_format`: whether a result with cached chunks equalled the full one."""

    async def render(self, render: Call, options: RequestOptions) -> Any:
        """Return the result of `render`, which has one conversation."""
        limits: PromptLimits = render["tok_params"]
        (messages,) = render["conversations"]
        sections = chunks.split_conversation(messages)
        changes_length = (limits.truncate_prompt_tokens, limits.pad_prompt_tokens) != (None, None)
        if len(sections) < 3 or changes_length:
            return await render()
        if self._is_correct.get(format_key := _describe_format(render)) is False:
            return await render()
        await yield_if_long(messages)
        chunks.materialize_iterators(messages)
        try:
            result = await self._render_sections(render, sections, options)
        except UnsupportedFormatError as error:
            logger.info("kpatch renders the complete history of such requests: %s.", error)
            self._is_correct[format_key], result = False, None
        except Exception:
            logger.debug("kpatch renders the complete history of one request.", exc_info=True)
            result = None
        if result is None:
            return await render()
        conversation, prompt, cached_count = result
        await yield_if_long(messages)
        max_length = limits.max_input_tokens
        if max_length is not None and len(prompt["prompt_token_ids"]) > max_length:
            return await render()
        if not cached_count or format_key in self._is_correct:
            return [conversation], [prompt]
        # The first result with cached chunks is compared, in case other code reads the messages.
        (expected_conversation,), (expected_prompt,) = full_result = await render()
        self._is_correct[format_key] = conversation == expected_conversation and all(
            prompt.get(field) == expected_prompt.get(field)
            for field in _PROMPT_FIELDS - {"arrival_time"}
        )
        if not self._is_correct[format_key]:
            logger.warning(
                "A cached history differs from its complete rendering, so kpatch renders the "
                "complete history in each turn. Prompts are correct."
            )
        return full_result

    async def _render_sections(
        self, render: Call, sections: list[list[Message]], options: RequestOptions
    ) -> tuple[list[Message], Prompt, int] | None:
        """Return the conversation, the prompt and the number of cached chunks, or None."""
        head, *later_sections = sections
        params: TemplateParams = render["chat_params"]
        keys = list(iter_keys(_describe_options(render, options), head, later_sections[:-1]))
        found = self._cache.get_segments(self._identity, keys)
        entries: list[Entry] = [found[key] for key in itertools.takewhile(found.get, keys)]
        continues_last = options.continues_last_message or bool(
            params.chat_template_kwargs.get("continue_final_message")
        )
        new_summaries = self._summarize([head, *later_sections[len(entries) :]], continues_last)
        if not new_summaries or any(new_summaries[0]):  # the head must have no call or answer
            return None
        summaries = [*(entry.summary for entry in entries), *new_summaries[1:]]
        contexts = compute_contexts(summaries)
        is_current = [entry.context == contexts[index] for index, entry in enumerate(entries)]
        cached_count = [*is_current, False].index(False)
        del entries[cached_count:]

        # The head is rendered differently if an answer follows it.
        has_answer = any(entry.summary.has_answer for entry in entries)
        substitute = [{"role": "assistant", "content": "Done"}] if has_answer else []
        new_ids = [call_id for context in contexts[cached_count:] for call_id in context.call_ids]
        with history_ids.use_assigned_ids(new_ids):
            prompt, (rendered_head, _, *new_sections) = await self._render_separately(
                render, [head, substitute, *later_sections[cached_count:]]
            )
        rendered = [RenderedChunk.from_section(rendered_head)]
        rendered += (entry.rendered for entry in entries)
        for index, section in enumerate(new_sections, cached_count):
            if summaries[index].has_answer != self._has_answer(section.messages):
                return None
            rendered.append(RenderedChunk.from_section(section))
        for index, key in enumerate(keys[cached_count:], cached_count):
            entry = Entry(summaries[index], contexts[index], rendered[index + 1])
            self._cache.set_result(self._identity, key, entry, entry.compute_size())
        await yield_if_long(render["conversations"][0])
        messages = list(rendered_head.messages)
        for entry in entries:
            messages += entry.rendered.load_messages()
        for section in new_sections:
            messages += section.messages
        token_ids = PackedIds.concatenate([(part.token_ids, part.packed_ids) for part in rendered])
        text = "".join(part.text for part in rendered)
        prompt = prompt | {"prompt_token_ids": token_ids} | ({"prompt": text} if text else {})
        return messages, prompt, cached_count

    async def _render_separately(
        self, render: Call, sections: list[list[Message]]
    ) -> tuple[Prompt, list[Section]]:
        """Return vLLM's prompt for `sections` and each rendered section."""
        messages, params = Separator.join_sections(sections), render["chat_params"]
        sources = TemplateSources()
        if self._model_format.has_template:
            params = replace_template_arguments(params, **{SOURCES_ARGUMENT: sources})
        (conversation,), (prompt,) = await render(conversations=[messages], chat_params=params)
        self._require_local_format(sources)
        await yield_if_long(messages)
        text = prompt.get("prompt")
        if text is not None and not self._model_format.has_template:
            raise UnsupportedFormatError("the request needs the decoded prompt, as for `echo`")
        if unknown_fields := prompt.keys() - _PROMPT_FIELDS:
            raise UnsupportedFormatError(f"the prompt has the fields {sorted(unknown_fields)}")
        rendered = self._separator.split_sections(conversation, prompt["prompt_token_ids"], text)
        await yield_if_long(messages)
        return prompt, rendered

    def _summarize(self, sections: list[list[Message]], continues_last: bool) -> list[Summary]:
        """Return the summary of each section, or an empty list if one cannot be rendered alone."""
        summaries = []
        for section in sections:
            if not chunks.is_self_contained(section):
                return []
            has_answer = self._model_format.has_template and chunks.predict_answer(
                section, continues_last=continues_last and section is sections[-1]
            )
            if has_answer is None:
                return []
            calls = history_ids.list_calls(section) if self._model_format.has_call_ids else ()
            summaries.append(Summary(calls, has_answer))
        return summaries

    def _has_answer(self, messages: list[Message]) -> bool:
        return self._model_format.has_template and chunks.has_answer(messages)

    def _require_local_format(self, template_sources: list[str]) -> None:
        if not self._model_format.has_template:
            if not self._is_local_encoder:
                raise UnsupportedFormatError("kpatch does not know this version of the encoder")
        elif not (template_sources and all(map(locality.is_local_template, template_sources))):
            raise UnsupportedFormatError("kpatch does not know the chat template's structure")

    @functools.cached_property
    def _is_local_encoder(self) -> bool:
        return locality.is_local_encoder(self._tokenizer)

    @functools.cached_property
    def _separator(self) -> Separator:
        return Separator(self._tokenizer, self._model_format.end_of_message)


@around
async def render_with_cache(render: Call) -> Any:
    """Decorate `render_chat_async`, outside of the decorator that merges and escapes messages."""
    renderer: Renderer = render["self"]
    options = get_current_options()
    if (
        options
        and (model_format := options.server.mode.model_format)
        and len(render["conversations"]) == 1
        and render["tok_params"] is not None
        and (cache := _get_history_cache(renderer.tokenizer, model_format))
    ):
        return await cache.render(render, options)
    return await render()


@functools.lru_cache(maxsize=8)
def _get_history_cache(tokenizer: object, model_format: ModelFormat) -> HistoryCache | None:
    """Return the tokenizer's cache, or None if kimi-tokenizer does not cache its prompts."""
    is_enabled = isinstance(tokenizer, SaltAwareTokenizer) and settings.get_cache_bytes()
    return HistoryCache(tokenizer, model_format) if is_enabled else None


def _describe_format(render: Call) -> str:
    """Return a text with the options that select the template and the fields of the prompt."""
    params: TemplateParams = render["chat_params"]
    arguments = params.chat_template_kwargs
    template = params.chat_template, arguments.get("chat_template"), bool(arguments.get("tools"))
    unlimited = dataclasses.replace(
        render["tok_params"], max_total_tokens=None, max_output_tokens=0
    )
    return repr((template, unlimited, sorted(render["prompt_extras"] or ())))


def _describe_options(render: Call, options: RequestOptions) -> str:
    """Return a text with the `cache_salt` and all else that can change how a message renders."""
    salt = (render["prompt_extras"] or {}).get("cache_salt") or None
    request_options = dataclasses.replace(options, server=cast(Any, None))
    return repr((salt, _describe_format(render), render["chat_params"], request_options))
