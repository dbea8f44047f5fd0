"""The `kimi_k2` tool parser. It receives the text that follows the reasoning."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from kpatch.api.hooks.declared import exists, real

from ...parsing.interface import BaseStreamParser
from ...parsing.parts import join_delta_text
from ...request_context import RequestOptions
from ...server_config import TEMPLATE_FORMAT, KpatchParser, ParserClasses, ServerConfig
from ...surface.apis import ExtractedCalls
from ...surface.parsers import PerChoiceToolParser, ToolParser
from ..parser_options import build_parser_options, build_tools, prepare_request, read_request_fields
from ..protocol import build_merged_delta, build_tool_calls
from .streams import ParserPool

_BaseParser: Any = real(ToolParser)


class KimiK2ToolParser(KpatchParser, _BaseParser):  # type: ignore[misc]
    structural_tag_model = "kimi"
    engine_based_streaming = exists(PerChoiceToolParser)

    def __init__(self, tokenizer: Any, tools: Any = None, **_: Any) -> None:
        super().__init__(tokenizer)
        self.tools = tools or []
        self._pool = ParserPool(
            TEMPLATE_FORMAT.create_token_scanner(tokenizer).stop_ids,
            shared=not self.engine_based_streaming,
        )

    def adjust_request(self, request: Any) -> Any:
        prepare_request(request, self.model_tokenizer)
        return super().adjust_request(request)

    def extract_tool_calls(self, model_output: str, request: Any, **_: Any) -> Any:
        deltas = self._create_stream_parser(request).finish("stop", model_output)
        calls = build_tool_calls(deltas)
        return real(ExtractedCalls)(
            tools_called=bool(calls), tool_calls=calls, content=join_delta_text(deltas, "content")
        )

    def extract_tool_calls_streaming(
        self,
        previous_text: str,
        current_text: str,
        delta_text: str,
        previous_token_ids: Sequence[int],
        current_token_ids: Sequence[int],
        delta_token_ids: Sequence[int],
        request: Any,
    ) -> Any:
        deltas = self._pool.feed_delta(
            lambda: self._create_stream_parser(request),
            previous_text,
            current_text,
            delta_text,
            delta_token_ids,
        )
        return build_merged_delta(deltas)

    def finish_streaming(self) -> Any:
        return build_merged_delta(self._pool.finish_stream())

    def _create_stream_parser(self, request: Any) -> BaseStreamParser:
        fields = read_request_fields(request)
        options = build_parser_options(
            fields, RequestOptions(ServerConfig(parsers=ParserClasses(tool=type(self))))
        )
        if not fields.tools:
            # The caller expects tool calls, although `tool_choice` defaults to "none" here.
            options = replace(options, tools=build_tools(self.tools), max_calls=None)
        return TEMPLATE_FORMAT.create_text_parser(options, "content")
