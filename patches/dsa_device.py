"""Put DeepSeek's sparse-attention buffer on the platform's device, not on "cuda".

vLLM 0.11.0 allocates `topk_indices_buffer` with `device="cuda"`, so DeepSeek-V3.2 and its
multi-token predictor cannot be built on any other platform.
"""

from kpatch import Inapplicable, Tree, Upstream

EDITS = "The device of `topk_indices_buffer`, in deepseek_v2.py and deepseek_mtp.py."
UPSTREAM = "Fixed in vLLM 0.11.1."
REMOVE_WHEN = "No server runs vLLM 0.11.0."

MODELS = ("model_executor/models/deepseek_v2.py", "model_executor/models/deepseek_mtp.py")
PLATFORM_DEVICE = "current_platform.device_type"


def edit(tree: Tree) -> None:
    paths = [path for path in MODELS if tree.exists(path) and "index_topk" in tree.read(path)]
    if not paths:
        raise Inapplicable("this vLLM has no DeepSeek sparse attention")
    if not [path for path in paths if use_platform_device(tree, path)]:
        raise Upstream("the buffers are on the platform's device")


def use_platform_device(tree: Tree, path: str) -> bool:
    """Allocate the buffer in `path` on the platform's device. Return whether the file changed."""
    model = tree.module(path)
    allocation = model.statement("topk_indices_buffer = torch.empty(...)")
    device = allocation.call("torch.empty(device=...)").keyword("device")
    assert device
    if device.matches('"cuda"'):
        device.replace(PLATFORM_DEVICE)
        model.ensure_import("from vllm.platforms import current_platform")
        return True
    if device.matches("self.device"):
        device.enclosing_function.statement(f"self.device = {PLATFORM_DEVICE}")
    elif not device.matches(PLATFORM_DEVICE):
        raise device.drift(f'expected the device "cuda" or the platform\'s, found `{device.code}`')
    return False
