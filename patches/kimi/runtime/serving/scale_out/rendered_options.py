"""The options that /render sends to /inference/v1/generate, which does not get the chat request.

They are stored in free-form fields, so a router or a server without kpatch passes them on.
"""

from typing import TypeVar

from pydantic import BaseModel, ValidationError

from ...parsing.parts import StartState
from ...request_context import OutputConstraint
from ...surface.scale_out import ParseContext, SamplingParams

_Options = TypeVar("_Options", bound=BaseModel)
_PARSING_KEY = "kpatch_parsing"
_STOP_FILTER_KEY = "kpatch_stop_filter"


class ParsingOptions(BaseModel):  # type: ignore[misc]
    """The inputs of `build_parser_options` that vLLM's `parse_context` lacks."""

    output_constraint: OutputConstraint = "none"
    structural_tag_prefix: str = ""
    previous_call_ids: tuple[str, ...] = ()


class StopFilterOptions(BaseModel):  # type: ignore[misc]
    start_state: StartState
    has_only_format: bool = False


def set_parsing_options(parse_context: ParseContext, options: ParsingOptions) -> None:
    parse_context.chat_template_kwargs = {
        **parse_context.chat_template_kwargs,
        _PARSING_KEY: options.model_dump(mode="json"),
    }


def get_parsing_options(parse_context: ParseContext, max_call_count: int) -> ParsingOptions:
    """Return the options in `parse_context`, or the defaults if /render ran without kpatch.

    The defaults have an empty id for each previous call, up to `max_call_count`.
    """
    if (value := parse_context.chat_template_kwargs.get(_PARSING_KEY)) is None:
        call_count = min(parse_context.history_tool_call_cnt, max_call_count)
        return ParsingOptions(previous_call_ids=("",) * call_count)
    return _validate_options(
        ParsingOptions, value, f"parse_context.chat_template_kwargs.{_PARSING_KEY}"
    )


def set_stop_filter_options(parameters: SamplingParams, options: StopFilterOptions) -> None:
    parameters.extra_args = {
        **(parameters.extra_args or {}),
        _STOP_FILTER_KEY: options.model_dump(mode="json"),
    }


def pop_stop_filter_options(parameters: SamplingParams) -> StopFilterOptions | None:
    """Remove the options from `parameters` and return them, or return None if there are none."""
    if (value := (parameters.extra_args or {}).pop(_STOP_FILTER_KEY, None)) is None:
        return None
    parameters.extra_args = parameters.extra_args or None
    return _validate_options(
        StopFilterOptions, value, f"sampling_params.extra_args.{_STOP_FILTER_KEY}"
    )


def _validate_options(options_class: type[_Options], value: object, field_name: str) -> _Options:
    try:
        options: _Options = options_class.model_validate(value)
    except ValidationError as error:
        raise ValueError(
            f"`{field_name}` is invalid: {error.errors()[0]['msg']}. Send the value that "
            "/v1/chat/completions/render returned, or omit the field."
        ) from None
    return options
