"""Prevent text from users and tools from being tokenized as control tokens.

The tokenizer converts every control token literal in the rendered text to that token. A request
that contains such a literal is therefore rendered twice: unchanged, which gives the text, and with
its strings tainted, which gives only the offsets of the literals that came from the request. After
the template has run, an escape marker is inserted into each of those literals, and the text is
tokenized with a split at each marker. The marker follows the first letters of the literal, where
Kimi's tokenizer ends a word anyway, so the token ids are those of ordinary text.
"""

import dataclasses
import functools
import re
import secrets
from collections.abc import Callable, Iterable, Mapping
from typing import Any, cast

from kpatch.api.hooks.declared import Call

from ..surface.server import Renderer, TokenizeParams
from ..surface.tokenizer import KimiTokenizer
from ..tokenizer.cache_salt import copy_salt
from . import text_joining
from .arguments import ParsedArguments
from .call_steps import Steps, make_async_decorator, make_sync_decorator
from .taint import Taint
from .tainted_template import compile_templates
from .template_wrapper import build_wrapper_template

Prompt = dict[str, Any]

ESCAPER_ARGUMENT = "kpatch_escaper"
"""The key of a request's `Escaper` in `chat_template_kwargs`, which reach the template's thread."""
RENDERED_ARGUMENTS = ("tools", "tools_ts_str", "documents")

# The marker is random, so that no request contains it.
_ESCAPE_MARKER = f"kpatch{secrets.token_hex(12)}"
# tiktoken's reserved tokens and vLLM's placeholder for a video are not among the added tokens.
_RESERVED_TOKEN_SUFFIX = r"\|[a-z]\w{0,60}\|>"
_FIRST_LETTERS = re.compile("[^A-Za-z]+[A-Za-z]+(?=[^A-Za-z])|.")


class ControlTokenMatcher:
    """Finds the literal text of one tokenizer's control tokens."""

    def __init__(self, added_vocab: Mapping[str, int]) -> None:
        tokens = sorted(token for token in added_vocab if len(token) > 1 and token[0] in "<[")
        # `re` scans for one first character several times as fast as for a set of them.
        self._patterns = {
            first_char: re.compile(f"{re.escape(first_char)}(?:{'|'.join(suffixes)})")
            for first_char, extra_patterns in (("<", [_RESERVED_TOKEN_SUFFIX]), ("[", []))
            if (
                suffixes := [
                    *(re.escape(token[1:]) for token in tokens if token[0] == first_char),
                    *extra_patterns,
                ]
            )
        }
        self.separator_token = (tokens[0], added_vocab[tokens[0]]) if tokens else None
        """The text and id of a token at which the tokenizer always splits its input."""

    def has_match(self, messages: Iterable[Any], *other_values: object) -> bool:
        """Return whether any text contains a control token literal. False positives can occur."""
        if self.separator_token is None:
            return False
        texts = list(map(repr, other_values))
        for message in messages:
            _collect_strings(message, texts)
        # `in` skips a text without the first character much faster than `re` does.
        return any(
            pattern.search(text)
            for first_char, pattern in self._patterns.items()
            for text in texts
            if first_char in text
        )

    @property
    def pattern(self) -> str:
        """A regular expression that matches every control token literal."""
        return "|".join(pattern.pattern for pattern in self._patterns.values())


@dataclasses.dataclass(frozen=True)
class Escaper:
    """Escapes the control token literals in one request."""

    matcher: ControlTokenMatcher
    taint: Taint

    def taint_message(self, message: Any) -> Any:
        """Copy `message` with its text tainted. vLLM reads media parts, so they are unchanged."""
        if not (isinstance(message, dict) and isinstance(parts := message.get("content"), list)):
            return self.taint.add_to(message)
        content = [
            part if text_joining.get_text(part) is None else self.taint.add_to(part)
            for part in parts
        ]
        return {**self.taint.add_to({**message, "content": None}), "content": content}

    def apply_chat_template(
        self, apply: Callable[..., Any], /, *args: Any, chat_template: str, **options: Any
    ) -> Any:
        """Call the tokenizer's `apply` for tainted messages. Return text with escape markers."""
        if options.get("tokenize", True):
            raise ValueError(
                "A message contains the text of a control token, which cannot be escaped with "
                "`return_assistant_tokens_mask`. Remove that text or that option."
            )
        wrapper = build_wrapper_template(chat_template, _render_template)
        arguments = [chat_template, self.matcher.pattern, *self.taint]
        return apply(*args, chat_template=wrapper, kpatch_arguments=arguments, **options)


def _render_template(context: Any, source: str, literal_pattern: str, *substitutes: str) -> str:
    """Render `source` with the original text, and insert a marker into each tainted literal."""
    taint = Taint(*substitutes)
    template, tainted_template = compile_templates(context.environment, source, taint)
    variables = dict(context.get_all())
    if "strftime_now" in variables:  # both renderings must read the same time
        variables["strftime_now"] = functools.cache(variables["strftime_now"])
    text = template.render(variables, messages=taint.remove_from(variables["messages"]))
    rendered_arguments = {key: variables[key] for key in RENDERED_ARGUMENTS if key in variables}
    tainted_text = tainted_template.render(variables, **taint.add_to(rendered_arguments))
    if taint.remove_from(tainted_text) != text:
        raise ValueError(
            "A message contains the text of a control token, and the chat template's output does "
            "not show which text came from the message. Remove the control token's text, or use a "
            "deterministic chat template."
        )

    def escape_if_tainted(literal: re.Match[str]) -> str:
        if tainted_text[literal.start()] not in substitutes:
            return literal[0]
        return _FIRST_LETTERS.sub(rf"\g<0>{_ESCAPE_MARKER}", literal[0], count=1)

    return re.sub(literal_pattern, escape_if_tainted, text)


@functools.lru_cache(maxsize=8)
def get_control_token_matcher(tokenizer: object) -> ControlTokenMatcher:
    return ControlTokenMatcher(cast(KimiTokenizer, tokenizer).get_added_vocab())


def wrap_apply_chat_template(
    apply: Callable[..., Any], template_arguments: Mapping[str, Any]
) -> Callable[..., Any]:
    """Return a tokenizer's `apply_chat_template`, which escapes if the request has an `Escaper`."""
    escaper = template_arguments.get(ESCAPER_ARGUMENT)
    if isinstance(escaper, Escaper):
        return functools.partial(escaper.apply_chat_template, apply)
    return apply


def _tokenize_prompts(tokenize: Call) -> Steps[Any]:
    """Tokenize the prompts that have escape markers first. vLLM then applies its limits to all."""
    prompts = []
    for prompt in tokenize["prompts"]:
        prompts.append(
            (yield from _tokenize_escaped_prompt(tokenize, prompt))
            if _has_escape_marker(prompt)
            else prompt
        )
    return (yield tokenize(prompts=prompts))


tokenize_prompts = make_sync_decorator(_tokenize_prompts)
tokenize_prompts_async = make_async_decorator(_tokenize_prompts)


def _tokenize_escaped_prompt(tokenize: Call, prompt: Prompt) -> Steps[Prompt]:
    """Tokenize `prompt` with a split at each escape marker.

    Each marker is replaced with a separator token, so that the prompt is tokenized in one call,
    which uses the segment cache if it is enabled.
    """
    renderer: Renderer = tokenize["self"]
    params: TokenizeParams = tokenize["params"]
    separator, separator_id = cast(
        tuple[str, int], get_control_token_matcher(renderer.tokenizer).separator_token
    )
    segments = prompt["prompt"].split(_ESCAPE_MARKER)
    text = copy_salt(prompt["prompt"], separator.join(segments))
    unlimited_params = dataclasses.replace(
        cast(Any, params), max_total_tokens=None, truncate_prompt_tokens=None
    )
    (tokenized,) = yield tokenize(prompts=[{"prompt": text}], params=unlimited_params)
    template_counts = (segment.count(separator) for segment in segments[:-1])
    ids = _remove_separators(tokenized["prompt_token_ids"], separator_id, template_counts)
    return {**prompt, "prompt": "".join(segments), "prompt_token_ids": ids}


def _has_escape_marker(prompt: Prompt) -> bool:
    return isinstance(text := prompt.get("prompt"), str) and _ESCAPE_MARKER in text


def _remove_separators(
    ids: list[int], separator_id: int, template_counts: Iterable[int]
) -> list[int]:
    """Return `ids` without the separator tokens that replaced escape markers.

    `template_counts` has, for each segment before a marker, the number of separator tokens that the
    chat template itself rendered. Those tokens are retained.
    """
    retained_ids: list[int] = []
    start = 0
    for count in template_counts:
        index = start - 1
        for _ in range(count + 1):
            index = ids.index(separator_id, index + 1)
        retained_ids += ids[start:index]
        start = index + 1
    return retained_ids + ids[start:]


def _collect_strings(value: Any, texts: list[str]) -> None:
    """Append the strings in `value` to `texts`.

    Other values are appended as their `repr`, which preserves every control token literal and is
    faster than a recursive traversal.
    """
    if not isinstance(value, dict):
        texts.append(repr(value))
        return
    for key, item in value.items():
        if isinstance(item, str):
            texts.append(item)
        elif key == "content" and isinstance(item, list):
            texts += filter(None, map(text_joining.get_text, item))
        elif key == "tool_calls" and isinstance(item, list):
            for call in item:
                _collect_strings(call, texts)
        elif isinstance(item, ParsedArguments):
            texts.append(item.text)
            if "\\u" in item.text or "\\/" in item.text:
                texts.append(repr(item))
        elif key == "function":
            _collect_strings(item, texts)
        elif item is not None:
            texts.append(repr(item))
