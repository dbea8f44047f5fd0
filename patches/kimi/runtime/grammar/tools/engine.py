"""Create the grammar of a request that has a tool tag. This module runs in the engine process.

It bypasses vLLM's backends. Most releases keep only the first backend that a request needs, so
tools would otherwise select the backend for later requests, or get one that cannot compile them.
"""

import threading
from concurrent.futures import Future
from functools import partial
from typing import TYPE_CHECKING, cast

from kpatch.api.hooks.declared import AttachedAttribute

from ...surface.grammar import Grammar, Request
from ...surface.tools import JsonConstraint, ToolManager
from ..engine import FORMAT_WRAPPER, create_gated_grammar
from .tag import TOOL_TAG_KEY, get_tool_tag, is_tool_tag

if TYPE_CHECKING:
    from .compiler import ToolCompiler, ToolSet

_COMPILER = AttachedAttribute["ToolCompiler"]("tool_compiler")


def init_tool_grammar(manager: ToolManager, request: Request) -> bool:
    """Start compiling the tool grammar of `request`, and return False if it has no tool tag.

    If the tools are cached, the request does not wait for a background thread.
    """
    structured_request, sampling_params = request.structured_output_request, request.sampling_params
    if not structured_request or FORMAT_WRAPPER.get(request, False):
        return False
    constraint_tag = get_tool_tag(sampling_params.structured_outputs)
    tag = constraint_tag or (sampling_params.extra_args or {}).get(TOOL_TAG_KEY)
    if not (isinstance(tag, str) and is_tool_tag(tag)):
        return False
    from .calls import ToolCallGrammar  # imported late, because it imports llguidance
    from .calls_or_content import CallsOrContentGrammar

    grammar: Future[Grammar] = Future()
    structured_request.grammar = grammar
    allow_padding, done_event = sampling_params.min_tokens > 0, threading.Event()

    def create_calls_grammar(tools: "Future[ToolSet]") -> Grammar:
        return ToolCallGrammar(tools.result(), allow_padding=allow_padding)

    def create_combined_grammar(tools: "Future[ToolSet]", content: Grammar) -> Grammar:
        calls = ToolCallGrammar(
            tools.result()._replace(is_forced=True), allow_padding=allow_padding
        )
        constraint = cast(JsonConstraint, sampling_params.structured_outputs)
        is_json = constraint.json is not None or bool(constraint.json_object)
        return CallsOrContentGrammar(
            calls, content, tools.result().matchers.vocabulary, is_json=is_json
        )

    def set_grammar(tools: "Future[ToolSet]") -> None:
        try:
            if request.is_finished():
                return
            if constraint_tag:
                gate = create_gated_grammar(
                    manager, request, partial(create_calls_grammar, tools), skip_reasoning=True
                )
                grammar.set_result(gate)
            else:  # vLLM now compiles the response format, as it does without tools
                FORMAT_WRAPPER.set(request, partial(create_combined_grammar, tools))
                manager.grammar_init(request)
        except Exception as error:
            grammar.set_exception(error)
        finally:
            done_event.set()

    _get_compiler(manager).compile_tool_set(tag, request.is_finished).add_done_callback(set_grammar)
    if manager.vllm_config.parallel_config.distributed_executor_backend == "external_launcher":
        # Each rank has its own scheduler, and all of them must start the request in the same step.
        done_event.wait()
    return True


def _get_compiler(manager: ToolManager) -> "ToolCompiler":
    from .compiler import ToolCompiler

    compiler = _COMPILER.get(manager, None)
    if compiler is None:
        compiler = ToolCompiler(
            manager.tokenizer, manager.vllm_config.model_config.get_vocab_size()
        )
        _COMPILER.set(manager, compiler)
    return compiler
