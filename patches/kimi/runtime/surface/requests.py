"""The vLLM interfaces that kimi-requests uses."""

from __future__ import annotations

from typing import Any, Protocol

from kpatch.api.hooks.declared import stands_for

_RESPONSES = "entrypoints.openai.responses"


@stands_for(f"{_RESPONSES}.api_router:responses")
def get_responses_handler(request: Any, /) -> Any:
    """Return the handler that serves the HTTP `request`, or None."""


@stands_for(f"{_RESPONSES}.serving:OpenAIServingResponses")
class ResponsesHandler(Protocol):
    response_store: dict[str, StoredResponse]


class OutputItem(Protocol):
    """An output item, which is a pydantic model from the `openai` package."""

    id: str | None

    def model_dump(self) -> dict[str, Any]: ...


@stands_for(f"{_RESPONSES}.protocol:ResponsesResponse")
class StoredResponse(Protocol):
    output: list[OutputItem]


@stands_for("entrypoints.anthropic.protocol:AnthropicMessage")
class AnthropicMessage(Protocol):
    role: str

    def __init__(self, *, role: str, content: Any) -> None: ...


@stands_for("renderers.params:TokenizeParams")
class ResponsesTokenizeParams(Protocol):
    max_total_tokens: int | None
    max_output_tokens: int | None
    max_output_tokens_param: str
    truncate_prompt_tokens: int | None
