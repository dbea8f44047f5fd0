"""Wrap the grammar of each Kimi request in a reasoning gate and an error boundary.

The error boundary keeps an exception in a grammar from stopping the engine.
"""

import functools
from collections.abc import Callable
from typing import Any

from kpatch.api.hooks.declared import AttachedAttribute, exists

from ..parsing.parts import StartState
from ..server_config import (
    ENCODER_FORMAT,
    TEMPLATE_FORMAT,
    ParserClasses,
    ServerConfig,
    is_kpatch_parser,
)
from ..surface import grammar as surface
from ..surface.backports import Until031
from ..surface.grammar import Grammar, Request, StructuredOutputManager
from .deferred import DeferredGrammar
from .error_boundary import GrammarErrorBoundary
from .reasoning_gate import ReasoningGate, StopTokens

FORMAT_WRAPPER = AttachedAttribute[Callable[[Grammar], Grammar]]("format_wrapper")
"""Wraps the grammar of a response format so that it also allows tool calls."""


def wrap_grammar_factory(
    manager: StructuredOutputManager, create: Callable[..., Grammar]
) -> Callable[..., Grammar]:
    """Wrap the manager's grammar factory `create` so that it gates the grammars for Kimi."""

    def create_grammar(request: Request, *args: Any, **kwargs: Any) -> Grammar:
        create_original = functools.partial(create, request, *args, **kwargs)
        if wrap_format := FORMAT_WRAPPER.get(request, None):
            return create_gated_grammar(
                manager, request, lambda: wrap_format(create_original()), skip_reasoning=True
            )
        config = manager.vllm_config.structured_outputs_config
        parsers = ParserClasses.from_names(config.reasoning_parser)
        mode = ServerConfig(parsers=parsers, tokenizer=manager.tokenizer).mode
        if mode.model_format is ENCODER_FORMAT and mode.parses_reasoning:
            if config.enable_in_reasoning:
                return create_original()
            return _create_encoder_format_grammar(manager, request, create_original)
        is_kpatch = is_kpatch_parser(parsers.reasoning)
        if not (is_kpatch or TEMPLATE_FORMAT.create_token_scanner(manager.tokenizer).has_markers):
            return create_original()
        skip_reasoning = is_kpatch and not config.enable_in_reasoning
        return create_gated_grammar(
            manager, request, create_original, skip_reasoning=skip_reasoning
        )

    return create_grammar


def _create_encoder_format_grammar(
    manager: StructuredOutputManager, request: Request, create: Callable[[], Grammar]
) -> Grammar:
    """Call `create`, and make its grammar start at the tag that ends the reasoning."""
    tokenizer = manager.tokenizer
    start = ENCODER_FORMAT.get_codec(tokenizer).get_start_state(request.prompt_token_ids or ())
    if start == "either":  # not a chat prompt, so vLLM's reasoning parser decides
        return create()
    # This makes vLLM pass every token to the grammar.
    request.structured_output_request.reasoning_ended = True

    def create_deferred() -> Grammar:
        grammar, constraint = create(), request.sampling_params.structured_outputs
        grammar_start = ENCODER_FORMAT.create_grammar_start(
            tokenizer,
            lambda ids: len(grammar.validate_tokens(list(ids))) == len(ids),
            bool(constraint and constraint.structural_tag),
        )
        return DeferredGrammar(grammar, grammar_start, tokenizer.eos_token_id)

    create_inner = create_deferred if start == "reasoning" else create
    return create_gated_grammar(manager, request, create_inner, skip_reasoning=False)


def create_gated_grammar(
    manager: StructuredOutputManager,
    request: Request,
    create: Callable[[], Grammar],
    *,
    skip_reasoning: bool,
) -> Grammar:
    """Call `create`, and wrap its grammar in an error boundary and a reasoning gate.

    With `skip_reasoning`, the grammar applies only to the tokens after the reasoning.
    """
    tokenizer = manager.tokenizer
    tokens = TEMPLATE_FORMAT.create_token_scanner(tokenizer)
    start: StartState = "content"
    if skip_reasoning:
        # This makes vLLM pass every token to the gate, which tracks the reasoning itself.
        request.structured_output_request.reasoning_ended = True
        if tokens.think_id is not None:
            start = tokens.get_start_state(request.prompt_token_ids or ())
    stop_ids = frozenset({tokenizer.eos_token_id, *request.sampling_params.all_stop_token_ids})
    special_ids = stop_ids.intersection(tokenizer.all_special_ids)
    stop_tokens = StopTokens(
        tokenizer.eos_token_id, special_ids | {tokenizer.eos_token_id}, stop_ids
    )
    boundary = GrammarErrorBoundary(request)
    try:
        boundary.grammar = create()
    except Exception:
        if exists(surface.SchedulerWithCompileErrors) or not exists(Until031):
            raise
        boundary.fail_request()
    return ReasoningGate(boundary, tokens, start, stop_tokens)
