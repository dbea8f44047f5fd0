"""The hooks for structured outputs and for the grammars of tool calls."""

from kpatch.api.hooks import (
    Decorate,
    Hook,
    Prepend,
    Shape,
    Wrap,
)

from .targets import (
    GRAMMAR_MANAGER,
    HANDLERS,
    REMOVE_WITH_PATCH,
    RENDER_CHAT,
    UNTIL_0_23,
    UNTIL_0_29,
    UNTIL_0_31,
    VALIDATE_GRAMMAR,
)

_REQUESTS_MODULE = "kimi.runtime.grammar.tools.requests as kimi_strict_tools"
_ENGINE_MODULE = "kimi.runtime.grammar.tools.engine as kimi_tool_grammar"
_TOOL_TAG_MODULE = "kimi.runtime.grammar.tools.tag as kimi_tool_tag"
_K3_INPUTS_MODULE = "kimi.runtime.grammar.k3_inputs as kimi_k3_inputs"
_APPLY_TAG = "parser.abstract_parser:DelegatingParser._apply_structural_tag"
_CHECK_LIMITS = (
    "if kimi_error := kimi_strict_tools.check_tool_limits(self, request):\n    return kimi_error"
)

PARSER_HOOKS = (
    Hook(
        "grammar-gate",
        why=(
            "A grammar must apply from the exact token at which reasoning ends, even among "
            "speculative draft tokens."
        ),
        remove_when=(
            "vLLM applies a grammar from the token that ends the reasoning, and a grammar error "
            "does not crash the engine."
        ),
        runtime="kimi.runtime.grammar.engine as kimi_grammar",
        shapes=(
            Shape(
                f"{GRAMMAR_MANAGER}.grammar_init",
                Wrap("self._create_grammar", "kimi_grammar.wrap_grammar_factory(\n    self, {}\n)"),
            ),
        ),
    ),
    Hook(
        "k3-tool-references",
        why="vLLM's K3 grammar does not constrain an argument whose schema is behind `$ref`.",
        remove_when="vLLM's K3 grammar resolves references, and merges them with their siblings.",
        runtime=_K3_INPUTS_MODULE,
        shapes=(
            Shape(
                "tool_parsers.structural_tag_registry:get_kimi_k3_structural_tag",
                Prepend("tools = kimi_k3_inputs.dereference_tools(tools)"),
                takes=("tools: list[FunctionToolParam]",),
            ),
            Shape(RENDER_CHAT, UNTIL_0_29),
        ),
    ),
    Hook(
        "k3-argument-unions",
        why="vLLM's K3 grammar does not constrain an argument that has no single `type`.",
        remove_when="vLLM's K3 grammar has one tag for each type of an argument.",
        runtime=_K3_INPUTS_MODULE,
        shapes=(
            Shape(
                "tool_parsers.structural_tag_registry:_k3_argument_tag",
                Decorate("kimi_k3_inputs.wrap_argument_tag"),
                takes=("schema",),
            ),
            Shape(RENDER_CHAT, UNTIL_0_29),
        ),
    ),
    Hook(
        "k3-format-tags",
        why=(
            "Beside a response format, K3 cannot call a tool unless one is strict. If one is, tags "
            "or text around the answer force a call."
        ),
        remove_when="vLLM allows K3 either calls or an answer in the format, with its tags.",
        runtime=_K3_INPUTS_MODULE,
        shapes=(
            Shape(
                _APPLY_TAG,
                Wrap(
                    "self.tool_strict_level",
                    "kimi_k3_inputs.get_strict_level(\n"
                    "    tool_parser, structured_outputs if is_auto else None, {}\n)",
                ),
                Wrap(
                    "OrFormat(elements=[tools_structural_tag.format, output_format])",
                    "kimi_k3_inputs.correct_alternatives(\n    tool_parser,\n    {},\n)",
                ),
            ),
            Shape(RENDER_CHAT, UNTIL_0_31),
        ),
    ),
)
"""The hooks of kimi-parsers."""


def build_limits_hook(api: str, target: str, request: str) -> Hook:
    """Return the hook that checks the size of the tools in the parameter `request` of `target`."""
    return Hook(
        f"tool-limits-{api}",
        why="Tools that exceed a limit must be rejected before the slow rendering of the prompt.",
        remove_when=REMOVE_WITH_PATCH,
        runtime=_REQUESTS_MODULE,
        shapes=(Shape(target, Prepend(_CHECK_LIMITS), takes=(request,)),),
    )


STRICT_TOOL_HOOKS = (
    *(build_limits_hook(api, *handler) for api, handler in HANDLERS.items()),
    Hook(
        "tool-tag",
        why="A request needs kpatch's structural tag for its tools instead of vLLM's grammar.",
        remove_when="Stock vLLM passes the tests in tests/patches/kimi/strict_tools/.",
        runtime=_REQUESTS_MODULE,
        shapes=(
            Shape(
                _APPLY_TAG,
                Prepend(
                    "if kimi_strict_tools.constrain_request(self, request):\n    return request"
                ),
                takes=("request: ChatCompletionRequest | ResponsesRequest",),
            ),
            Shape(
                "tool_parsers.abstract_tool_parser:ToolParser.adjust_request",
                UNTIL_0_23,
                Prepend(
                    "if kimi_strict_tools.constrain_request_by_tool_parser(self, request):\n"
                    "    return request"
                ),
            ),
        ),
    ),
    Hook(
        "tool-tag-validation",
        why="vLLM's backends cannot parse kpatch's structural tag, so they must not validate it.",
        remove_when=REMOVE_WITH_PATCH,
        runtime=_TOOL_TAG_MODULE,
        shapes=(
            Shape(
                VALIDATE_GRAMMAR,
                Prepend("if kimi_tool_tag.get_tool_tag(self.structured_outputs):\n    return"),
            ),
        ),
    ),
    Hook(
        "tool-grammar",
        why="The engine must compile kpatch's structural tag with kpatch's code, for any backend.",
        remove_when=REMOVE_WITH_PATCH,
        runtime=_ENGINE_MODULE,
        shapes=(
            Shape(
                f"{GRAMMAR_MANAGER}.grammar_init",
                Prepend("if kimi_tool_grammar.init_tool_grammar(self, request):\n    return"),
                takes=("request: Request",),
            ),
        ),
    ),
)
"""The hooks of kimi-strict-tools."""
