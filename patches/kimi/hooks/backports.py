"""The hooks that only past releases need. Their run-time code is in `runtime/backports`."""

from kpatch.api.hooks import (
    Before,
    Decorate,
    Field,
    Has,
    Hook,
    Keyword,
    Prepend,
    Replace,
    Shape,
    Wrap,
)

from .targets import (
    DETOKENIZER,
    GRAMMAR_MANAGER,
    MESSAGES,
    RESPONSES,
    UNTIL_0_23,
    UNTIL_0_29,
    UNTIL_0_31,
    VALIDATE_GRAMMAR,
)

_REMOVE_WHEN = "No server runs a vLLM release that needs this backport."
_DETOKENIZER_MODULE = "kimi.runtime.backports.detokenizer as kimi_backports"
_STRICT_TOOLS_MODULE = "kimi.runtime.backports.strict_tools as kimi_backports"
_TOOL_TAG_MODULE = "kimi.runtime.grammar.tools.tag as kimi_tool_tag"
_OLD_DEFAULT_LEVEL = 'tool_strict_level = "auto"'
_FRONTEND_ARGUMENTS = "entrypoints.launchers.cli_args:BaseFrontendArgs"

PARSER_HOOKS = (
    Hook(
        "responses-first-event",
        why=(
            "In older releases, the first event of a /v1/responses stream fails if the request "
            "has a JSON schema."
        ),
        remove_when=_REMOVE_WHEN,
        backport=True,
        shapes=(
            Shape(
                f"{RESPONSES}.responses_stream_generator",
                UNTIL_0_31,
                Keyword("ResponsesResponse.from_request(...).model_dump", "by_alias", "True"),
            ),
        ),
    ),
    Hook(
        "one-call-field",
        why="Until 0.27 /v1/messages has no `disable_parallel_tool_use`.",
        remove_when=_REMOVE_WHEN,
        backport=True,
        shapes=(
            Shape(
                "entrypoints.anthropic.protocol:AnthropicToolChoice",
                UNTIL_0_29,
                Field("disable_parallel_tool_use: bool | None = None"),
            ),
        ),
    ),
    Hook(
        "one-call",
        why=(
            "Until 0.29, the conversion from /v1/messages to a chat request drops "
            "`disable_parallel_tool_use`."
        ),
        remove_when=_REMOVE_WHEN,
        backport=True,
        shapes=(
            Shape(
                f"{MESSAGES}._convert_tool_choice",
                UNTIL_0_29,
                Before(
                    "tool_choice_type = anthropic_request.tool_choice.type",
                    """
                    if anthropic_request.tool_choice.disable_parallel_tool_use:
                        req.parallel_tool_calls = False
                    """,
                ),
            ),
        ),
    ),
    Hook(
        "no-guidance",
        why="Until 0.31, the guidance backend crashes the engine on Kimi's tokenizer.",
        remove_when=_REMOVE_WHEN,
        runtime="kimi.runtime.backports.guidance as kimi_guidance",
        backport=True,
        shapes=(
            Shape(
                VALIDATE_GRAMMAR,
                UNTIL_0_31,
                Before(
                    "self.structured_outputs.__post_init__()",
                    "kimi_guidance.reject_slow_tokenizer(self.structured_outputs, tokenizer)",
                ),
            ),
        ),
    ),
    Hook(
        "earliest-stop",
        why=(
            "Older releases select the first matching stop string in the request's list, so the "
            "response depends on how tokens are grouped into engine steps."
        ),
        remove_when=_REMOVE_WHEN,
        runtime=_DETOKENIZER_MODULE,
        backport=True,
        shapes=(
            Shape(
                f"{DETOKENIZER}:check_stop_strings",
                Has("return stop_str, stop_index"),
                Decorate("kimi_backports.select_earliest_stop"),
                takes=("output_text", "new_char_count", "stop"),
            ),
        ),
    ),
    Hook(
        "short-window",
        why="In older releases, the detokenizer copies the list of all tokens for each new one.",
        remove_when=_REMOVE_WHEN,
        runtime=_DETOKENIZER_MODULE,
        speed_only=True,
        backport=True,
        shapes=(
            Shape(
                f"{DETOKENIZER}:SlowIncrementalDetokenizer.decode_next",
                Has(
                    "output_tokens = prev_tokens + new_tokens",
                    at="tokenizers.detokenizer_utils:detokenize_incrementally",
                ),
                Prepend("kimi_backports.drop_read_tokens(self)"),
            ),
        ),
    ),
)
"""The hooks of kimi-parsers."""

STRICT_TOOL_HOOKS = (
    Hook(
        "mask-without-backend",
        why=(
            "Until 0.34, only a structured-output backend can allocate the token bitmask, and "
            "tool grammars do not create a backend."
        ),
        remove_when=_REMOVE_WHEN,
        runtime=_STRICT_TOOLS_MODULE,
        backport=True,
        shapes=(
            Shape(
                f"{GRAMMAR_MANAGER}.grammar_bitmask",
                Replace(
                    "assert self.backend is not None",
                    "allocator = self.backend or kimi_backports.BitmaskAllocator(self)",
                ),
                Wrap("self.backend.allocate_token_bitmask", "allocator.allocate_token_bitmask"),
            ),
        ),
    ),
    Hook(
        "tool-tag-in-responses",
        why="Until 0.23, the reasoning parser drops the structural tag of a /v1/responses request.",
        remove_when=_REMOVE_WHEN,
        runtime=_TOOL_TAG_MODULE,
        backport=True,
        shapes=(
            Shape(
                "reasoning.abs_reasoning_parsers:ReasoningParser.prepare_structured_tag",
                Has("return None"),
                Prepend("if kimi_tool_tag.is_tool_tag(original_tag):\n    return original_tag"),
            ),
        ),
    ),
    Hook(
        "strict-field",
        why="Until 0.23, a tool in /v1/messages has no `strict` field.",
        remove_when=_REMOVE_WHEN,
        backport=True,
        shapes=(
            Shape(
                "entrypoints.anthropic.protocol:AnthropicTool",
                UNTIL_0_23,
                Field("strict: bool | None = None"),
            ),
        ),
    ),
    Hook(
        "strict-in-messages",
        why="Until 0.23, the conversion from /v1/messages to a chat request drops `strict`.",
        remove_when=_REMOVE_WHEN,
        runtime=_STRICT_TOOLS_MODULE,
        backport=True,
        shapes=(
            Shape(
                f"{MESSAGES}._convert_tools",
                UNTIL_0_23,
                Before(
                    "req.tools = tools",
                    "kimi_backports.copy_strict_flags(anthropic_request.tools, tools)",
                ),
            ),
        ),
    ),
    Hook(
        "no-default-level",
        why=(
            "An explicit `--tool-strict-level auto` overrides KPATCH_STRICT_TOOLS, but in 0.31 "
            "and 0.32 `auto` is also the default value."
        ),
        remove_when=_REMOVE_WHEN,
        backport=True,
        shapes=(
            Shape(
                _FRONTEND_ARGUMENTS,
                Replace(_OLD_DEFAULT_LEVEL, "tool_strict_level: ToolStrictLevelName | None = None"),
            ),
        ),
    ),
    Hook(
        "no-level",
        why="In 0.31 and 0.32, the parser manager does not accept an unset `--tool-strict-level`.",
        remove_when=_REMOVE_WHEN,
        runtime=_STRICT_TOOLS_MODULE,
        backport=True,
        shapes=(
            Shape(
                "parser.parser_manager:ParserManager",
                Has(_OLD_DEFAULT_LEVEL, at=_FRONTEND_ARGUMENTS),
                Replace(
                    "strict_level = ToolStrictLevel.from_name(tool_strict_level)",
                    """
                    strict_level = kimi_backports.NO_LEVEL
                    if tool_strict_level is not None:
                        strict_level = ToolStrictLevel.from_name(tool_strict_level)
                    """,
                ),
            ),
        ),
    ),
)
"""The hooks of kimi-strict-tools."""
