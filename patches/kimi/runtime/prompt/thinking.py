"""Convert each API's thinking options to the arguments that Kimi's chat template reads."""

from collections.abc import Mapping
from typing import Any

from .fields import filter_dicts, get_nested

_THINKING_TYPES = {"enabled": True, "disabled": False, "between_tools": False}


def set_thinking_argument(body: dict[str, Any], defaults: Mapping[str, Any]) -> None:
    """Set `chat_template_kwargs.thinking` in `body`, if the request or `defaults` specifies it."""
    template_arguments = body.get("chat_template_kwargs") or {}
    if not isinstance(template_arguments, dict):
        return
    for setting in (
        template_arguments.get("thinking"),
        _get_thinking_setting(template_arguments, body),
        defaults.get("thinking"),
    ):
        if setting is not None:
            break
    else:
        setting = _get_thinking_setting(defaults)
    if not isinstance(setting, bool):
        return
    # vLLM's own Kimi parser reads both keys.
    body["chat_template_kwargs"] = {
        **template_arguments,
        "thinking": setting,
        "enable_thinking": setting,
    }
    if template_arguments.get("thinking") is True and body.get("reasoning_effort") == "none":
        del body["reasoning_effort"]  # older releases would hide the reasoning


def set_preserve_thinking_argument(body: dict[str, Any]) -> None:
    """Set `chat_template_kwargs.preserve_thinking`, if the request asks to keep all reasoning."""
    edits = filter_dicts(get_nested(body, "context_management", "edits"))
    keep_values = [
        edit.get("keep") for edit in edits if str(edit.get("type")).startswith("clear_thinking")
    ]
    keep_values.append(get_nested(body, "thinking", "keep"))
    template_arguments = body.get("chat_template_kwargs") or {}
    should_keep_all = "all" in keep_values or {"type": "all"} in keep_values
    if (
        should_keep_all
        and isinstance(template_arguments, dict)
        and template_arguments.get("preserve_thinking") is None
    ):
        body["chat_template_kwargs"] = {**template_arguments, "preserve_thinking": True}


def _get_thinking_setting(*sources: Mapping[str, Any]) -> bool | None:
    """Return False if any option in `sources` disables thinking, True if one enables it, or None.

    A reasoning effort other than "none" is ignored.
    """
    settings: list[object] = []
    for source in sources:
        settings.append(source.get("enable_thinking"))
        settings.append(_THINKING_TYPES.get(str(get_nested(source, "thinking", "type"))))
        efforts = [get_nested(source, key, "effort") for key in ("reasoning", "thinking")]
        if "none" in (source.get("reasoning_effort"), *efforts):
            settings.append(False)
    return min((setting for setting in settings if isinstance(setting, bool)), default=None)
