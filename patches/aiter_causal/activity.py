"""Report whether a server's draft model uses the patched attention backend."""

from argparse import Namespace

_BACKEND = "ROCM_AITER_FA"


def inactive(arguments: Namespace, config: object) -> dict[str, str]:
    """Return `{patch id: reason}` if the patch has no effect in this server, or else `{}`.

    The result depends only on the command-line `arguments`, because vLLM selects attention backends
    in its worker processes.
    """
    options = vars(arguments)
    if not (speculative_config := options.get("speculative_config")):
        return {"aiter-causal": "there is no draft model, because --speculative-config is not set"}
    backend_name = speculative_config.get("attention_backend") or options.get("attention_backend")
    if str(backend_name).upper().endswith(_BACKEND):
        return {}
    return {
        "aiter-causal": f"the draft is not set to run on {_BACKEND}; set "
        f"attention_backend to {_BACKEND} in --speculative-config"
    }
