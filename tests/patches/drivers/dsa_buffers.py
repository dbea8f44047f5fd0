"""Construct DeepSeek-V3.2 and its MTP layer on a platform without CUDA.

The sublayers are mocks. The mock decoder layer records the buffer that it receives.
"""

from types import SimpleNamespace
from unittest import mock

import vllm.platforms
import vllm.utils
from variants import load_module, print_results

CONFIG = mock.MagicMock()
CONFIG.model_config.hf_config = SimpleNamespace(
    index_topk=8, vocab_size=16, hidden_size=4, num_hidden_layers=1, rms_norm_eps=1e-6
)
CONFIG.scheduler_config.max_num_batched_tokens = 32
CONFIG.compilation_config.level = 0
MODELS = {"deepseek_v2": "DeepseekV2Model", "deepseek_mtp": "DeepSeekMultiTokenPredictorLayer"}


def get_buffer_device(module, class_name):
    for name in ("RMSNorm", "VocabParallelEmbedding", "SharedHead", "get_pp_group"):
        setattr(module, name, mock.MagicMock())
    module.make_layers = lambda count, create_layer, prefix: (0, count, [create_layer(prefix)])
    module.DeepseekV2DecoderLayer = layer = mock.MagicMock()
    try:
        getattr(module, class_name)(vllm_config=CONFIG, prefix="model")
    except (AssertionError, RuntimeError) as error:
        return f"failed: {error}"
    return layer.call_args.args[-1].device.type


def run_variant(directory):
    return {
        name: get_buffer_device(
            load_module(directory, f"model_executor/models/{name}.py"), class_name
        )
        for name, class_name in MODELS.items()
    }


if __name__ == "__main__":
    import vllm.model_executor.models.deepseek_mtp

    # "meta" is never a default device, so a buffer on it must have used the platform's device.
    vllm.platforms.current_platform.device_type = "meta"
    # A custom op can be registered only once, but each variant imports the module again.
    vllm.utils.direct_register_custom_op = mock.Mock()
    print_results(run_variant)
