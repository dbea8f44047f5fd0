"""The server's configuration: which Kimi format it serves, and which code parses the output.

It is read from the server's arguments and config, whose names are stable although vLLM's handlers
rename and regroup their own copies. `attach_server_config` stores it on the objects that every
hook can reach.
"""

import contextlib
import enum
import logging
from collections.abc import Iterable, Mapping
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from kpatch.api.hooks.declared import AttachedAttribute, is_a, offers, real

from .parsing.interface import Codec, EncoderFormat, ModelFormat, TemplateFormat
from .parsing.k2.format import K2
from .parsing.k3.format import K3
from .surface import server as surface
from .surface.server import Arguments, EngineClient, ModelConfig, Renderer

logger = logging.getLogger(__name__)

TEMPLATE_FORMAT: TemplateFormat = K2
"""The format of kpatch's parser classes, tool grammars and call ids, for any server."""
ENCODER_FORMAT: EncoderFormat = K3
"""The format of the renderer that has no chat template."""

_FORMATS: tuple[ModelFormat, ...] = (TEMPLATE_FORMAT, ENCODER_FORMAT)
_DEEPSEEK_R1_CLASS_NAME = "DeepSeekR1ReasoningParser"


class KpatchParser:
    """The base of the parser classes that kpatch registers as `kimi_k2`."""


class ParserClasses(NamedTuple):
    """Parser classes, or None where the server has no such parser."""

    reasoning: type | None = None
    tool: type | None = None

    @classmethod
    def from_names(cls, reasoning: str | None, tool: str | None = None) -> "ParserClasses":
        return cls(
            real(surface.ReasoningRegistry).get_reasoning_parser(reasoning) if reasoning else None,
            real(surface.ToolRegistry).get_tool_parser(tool) if tool else None,
        )

    @classmethod
    def from_values(cls, values: Iterable[object]) -> "ParserClasses":
        """Return the parser classes in `values`, including those inside combined parsers."""
        classes: list[Any] = [value for value in values if isinstance(value, type)]
        for candidate in classes[:]:
            if issubclass(candidate, real(surface.CombinedParser)):
                classes += filter(None, (candidate.reasoning_parser_cls, candidate.tool_parser_cls))
        bases = real(surface.ReasoningParser), real(surface.ToolParser)
        return cls(
            *(next((item for item in classes if issubclass(item, base)), None) for base in bases)
        )

    @property
    def are_all_kpatch(self) -> bool:
        """Whether there is at least one parser, and every parser is kpatch's."""
        return any(self) and all(map(is_kpatch_parser, filter(None, self)))

    @property
    def has_deepseek_r1(self) -> bool:
        return self.reasoning is not None and self.reasoning.__name__ == _DEEPSEEK_R1_CLASS_NAME


class OutputParser(enum.Enum):
    """The code that parses the model's output."""

    VLLM = enum.auto()
    """vLLM's own parsers, or none. kpatch does not change the response."""
    MIXED = enum.auto()
    """vLLM's generators, which call one of kpatch's parser classes and one other parser."""
    KPATCH = enum.auto()
    """kpatch's API adapters, instead of the parser classes."""


class ServingMode(NamedTuple):
    """The model format and the parsers that a server uses."""

    model_format: ModelFormat | None
    """None for another model, or for an unexpected tokenizer."""
    output_parser: OutputParser
    parses_reasoning: bool
    """Whether kpatch's code implements the server's reasoning parser."""
    parses_tool_calls: bool
    """Whether kpatch's code implements the server's tool parser."""
    tokenizer_mismatch: str | None
    """How the tokenizer differs from the one that the selected format expects."""


class ServerConfig:
    """The settings of one server.

    A program that builds vLLM's handlers itself has no `arguments`, and passes `parsers` instead.
    """

    def __init__(
        self,
        arguments: Arguments | None = None,
        model: ModelConfig | None = None,
        parsers: ParserClasses | None = None,
        tokenizer: object = None,
    ) -> None:
        self._tokenizer = tokenizer
        self._arguments = arguments
        self._model = model
        self._parsers = parsers or ParserClasses()

    @cached_property
    def parsers(self) -> ParserClasses:
        """The parser classes. They are resolved lazily, so that vLLM reports an unknown name."""
        return ParserClasses.from_names(*self.parser_names) if self._arguments else self._parsers

    @property
    def parser_names(self) -> tuple[str | None, str | None]:
        """The names of the reasoning parser and of the tool parser."""
        if (arguments := self._arguments) is None:
            return None, None
        return (
            arguments.reasoning_parser or arguments.structured_outputs_config.reasoning_parser,
            arguments.tool_call_parser if arguments.enable_auto_tool_choice else None,
        )

    @cached_property
    def mode(self) -> ServingMode:
        return _compute_serving_mode(self.parsers, self._model, self._tokenizer)

    def get_codec(self, tokenizer: object) -> Codec:
        """Return the codec of a server whose output parser is `OutputParser.KPATCH`."""
        return (self.mode.model_format or TEMPLATE_FORMAT).get_codec(tokenizer)

    @property
    def template_arguments(self) -> Mapping[str, Any]:
        return (self._arguments and self._arguments.default_chat_template_kwargs) or {}

    @property
    def keep_alive_seconds(self) -> int:
        if self._arguments and offers(self._arguments, surface.ArgumentsWithKeepAlive):
            return self._arguments.sse_keep_alive_interval
        return 0

    @property
    def grammar_backend(self) -> str:
        return self._arguments.structured_outputs_config.backend if self._arguments else "auto"

    @property
    def may_log_outputs(self) -> bool:
        return self._arguments is None or self._arguments.enable_log_outputs


_ATTACHED_CONFIG = AttachedAttribute[ServerConfig]("server")


def attach_server_config(arguments: Arguments, engine: EngineClient, state: object) -> None:
    """Create the server config, and attach it to the app's `state`, `engine` and its renderer."""
    attach_render_server_config(arguments, engine.model_config, engine.renderer, state)
    share_server_config(state, engine)


def attach_render_server_config(
    arguments: Arguments, model: ModelConfig, renderer: Renderer, state: object
) -> None:
    """Create the server config, and attach it to the app's `state` and to `renderer`."""
    server = ServerConfig(arguments, model, tokenizer=renderer.tokenizer)
    with contextlib.suppress(KeyError):  # an unknown parser, which vLLM is about to report
        _ = server.mode  # Compute it now, so that any warning is logged at startup.
    for holder in (state, renderer):
        _ATTACHED_CONFIG.set(holder, server)


def share_server_config(state: object, holder: object) -> None:
    """Attach the server config of the app's `state` to `holder`."""
    _ATTACHED_CONFIG.set(holder, get_server_config(state))


def get_server_config(holder: object) -> ServerConfig:
    """Return the server config of `holder`: the app's state, the renderer, or a handler.

    A handler gets it from its engine client. If none is attached, it is derived from the attributes
    of `holder`.
    """
    if server := _ATTACHED_CONFIG.get(holder, None):
        return server
    attributes = list(vars(holder).values())
    engines = [value for value in attributes if is_a(value, EngineClient)]
    server = next(filter(None, (_ATTACHED_CONFIG.get(engine, None) for engine in engines)), None)
    if server is None:
        model = next((value for value in attributes if is_a(value, ModelConfig)), None)
        renderer = engines[0].renderer if engines else holder
        tokenizer = renderer.tokenizer if is_a(renderer, Renderer) else None
        return ServerConfig(None, model, ParserClasses.from_values(attributes), tokenizer)
    _ATTACHED_CONFIG.set(holder, server)
    return server


def is_kpatch_parser(parser: object) -> bool:
    """Return whether `parser`, an instance or a class, is one that kpatch registers."""
    return issubclass(parser if isinstance(parser, type) else type(parser), KpatchParser)


def is_kimi_parser(parser: type) -> bool:
    """Return whether `parser` is one of kpatch's or vLLM's parsers for a Kimi format."""
    return _get_parser_format(parser) is not None


def _compute_serving_mode(
    parsers: ParserClasses, model: ModelConfig | None, tokenizer: object
) -> ServingMode:
    model_format = _select_format(parsers, model)
    mismatch = _find_tokenizer_mismatch(model_format, tokenizer) if model_format else None
    if mismatch:
        model_format = None
    if model_format is None or model_format.has_kpatch_parsers:
        parses_reasoning, parses_tool_calls = map(is_kpatch_parser, parsers)
        # `deepseek_r1` parses Kimi's own think tags, and older recipes pair it with `kimi_k2`.
        replaces_parsers = parsers.are_all_kpatch or (parsers.has_deepseek_r1 and parses_tool_calls)
    else:
        # A plugin's subclass is not replaced, because its purpose is to parse differently.
        replaces_parsers = any(parsers) and all(
            parser.__module__.startswith("vllm.") and _get_parser_format(parser) is model_format
            for parser in filter(None, parsers)
        )
        parses_reasoning = replaces_parsers and parsers.reasoning is not None
        parses_tool_calls = replaces_parsers and parsers.tool is not None
    output_parser = OutputParser.VLLM
    if replaces_parsers:
        output_parser = OutputParser.KPATCH
    elif any(map(is_kpatch_parser, parsers)):
        output_parser = OutputParser.MIXED
    return ServingMode(model_format, output_parser, parses_reasoning, parses_tool_calls, mismatch)


def _select_format(parsers: ParserClasses, model: ModelConfig | None) -> ModelFormat | None:
    """Return the format of the tool parser, or else of the reasoning parser or the model type."""
    if parser := parsers.tool or parsers.reasoning:
        return _get_parser_format(parser)
    configs = (model.hf_config, model.hf_text_config) if model else ()
    model_types = {config.model_type for config in configs}
    return next((item for item in _FORMATS if model_types.intersection(item.model_types)), None)


@lru_cache(maxsize=8)
def _find_tokenizer_mismatch(model_format: ModelFormat, tokenizer: object) -> str | None:
    if model_format.find_tokenizer_mismatch is None or tokenizer is None:
        return None
    try:
        mismatch = model_format.find_tokenizer_mismatch(tokenizer)
    except Exception as error:  # the model's code may fail in any way
        mismatch = f"{type(error).__name__}: {error}"
    if mismatch:
        logger.warning(
            "kpatch: this tokenizer differs from the one that kpatch expects for %s (%s), so "
            "vLLM handles requests and responses without the fixes of kimi-parsers, "
            "kimi-requests and length-flush.",
            model_format.name,
            mismatch,
        )
    return mismatch


def _get_parser_format(parser: type) -> ModelFormat | None:
    names = [base.__name__ for base in parser.__mro__]
    return next(
        (item for item in _FORMATS if any(name.startswith(item.name) for name in names)), None
    )
