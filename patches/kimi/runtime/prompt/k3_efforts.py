"""Replace a reasoning effort with the nearest one that the server's K3 encoder accepts."""

from kpatch.api.hooks.declared import AttachedAttribute, Call, real

from ..request_context import replace_template_arguments
from ..surface.server import ChatParams

_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_ACCEPTED_EFFORTS = AttachedAttribute[list[str]]("accepted_efforts")


def select_effort(encode: Call, params: ChatParams) -> ChatParams:
    """Return `params` with an accepted effort. vLLM rejects an effort that no API defines.

    `encode` is a call of the renderer's encoder. Of two equally near efforts, the higher is used.
    """
    arguments = params.chat_template_kwargs
    effort = arguments.get("thinking_effort")
    if effort is None and (effort := arguments.get("reasoning_effort")) == "none":
        return params  # vLLM disables thinking
    if effort not in _EFFORTS:
        return params
    nearest = min(
        reversed(_get_accepted_efforts(encode)),
        key=lambda candidate: abs(_EFFORTS.index(candidate) - _EFFORTS.index(effort)),
        default=effort,
    )
    return replace_template_arguments(params, thinking_effort=nearest)


def _get_accepted_efforts(encode: Call) -> list[str]:
    """Try each effort once per renderer, because neither vLLM nor the encoder lists both limits."""
    if (efforts := _ACCEPTED_EFFORTS.get(encode["self"], None)) is None:
        efforts = [effort for effort in _EFFORTS if _is_accepted(encode, effort)]
        _ACCEPTED_EFFORTS.set(encode["self"], efforts)
    return efforts


def _is_accepted(encode: Call, effort: str) -> bool:
    params = real(ChatParams)(chat_template_kwargs={"thinking": True, "thinking_effort": effort})
    try:
        encode(conversation=[{"role": "user", "content": "Hi"}], params=params)
    except Exception:  # the model's code may fail in any way
        return False
    return True
