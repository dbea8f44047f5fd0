"""The vLLM interfaces that only the history cache uses. If one changes, its hook is skipped."""

from __future__ import annotations

from typing import Any, Protocol

from kpatch.api.hooks.declared import stands_for


@stands_for("renderers.params:TokenizeParams")
class PromptLimits(Protocol):
    max_total_tokens: int | None
    max_output_tokens: int | None
    pad_prompt_tokens: int | None
    truncate_prompt_tokens: int | None

    @property
    def max_input_tokens(self) -> int | None: ...


@stands_for("renderers.params:ChatParams")
class TemplateParams(Protocol):
    chat_template: str | None
    chat_template_kwargs: dict[str, Any]
