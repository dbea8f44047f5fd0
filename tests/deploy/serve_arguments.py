"""Parse command lines as `vllm serve` does, and print the results as JSON.

This script runs in vLLM's interpreter.
"""

import dataclasses
import json
import sys
import typing
from types import SimpleNamespace
from unittest import mock

import torch
import vllm.envs
import vllm.platforms

vllm.platforms.current_platform.device_type = "cpu"  # The parser's defaults need a device.

import vllm.config  # noqa: E402
from vllm import _aiter_ops, triton_utils  # noqa: E402
from vllm.config.speculative import SpeculativeConfig, SpeculativeMethod  # noqa: E402
from vllm.entrypoints.cli.serve import ServeSubcommand  # noqa: E402
from vllm.model_executor.model_loader import get_model_loader  # noqa: E402
from vllm.platforms.interface import DeviceCapability  # noqa: E402
from vllm.reasoning import ReasoningParserManager  # noqa: E402
from vllm.tool_parsers import ToolParserManager  # noqa: E402
from vllm.utils.argparse_utils import FlexibleArgumentParser  # noqa: E402
from vllm.v1.attention.backends.mla import rocm_aiter_mla  # noqa: E402
from vllm.v1.attention.backends.registry import AttentionBackendEnum  # noqa: E402
from vllm.v1.attention.selector import get_attn_backend  # noqa: E402

command, parser = ServeSubcommand(), FlexibleArgumentParser()
command.subparser_init(parser.add_subparsers(dest="subparser"))


def parse_serve_arguments(arguments):
    parsed = parser.parse_args(["serve", *arguments])
    command.validate(parsed)
    ToolParserManager.get_tool_parser(parsed.tool_call_parser)
    ReasoningParserManager.get_reasoning_parser(parsed.reasoning_parser)
    fields = {field.name for field in dataclasses.fields(SpeculativeConfig)}
    assert fields >= parsed.speculative_config.keys()
    assert parsed.speculative_config["method"] in typing.get_args(SpeculativeMethod)
    SpeculativeConfig._parse_attention_backend(parsed.speculative_config.get("attention_backend"))
    get_model_loader(vllm.config.LoadConfig(load_format=parsed.load_format))
    return vars(parsed)


def simulate_mi300x():
    """Fake the GPU's name and capability, and the presence of AITER."""
    gpu = SimpleNamespace(gcnArchName="gfx942")
    with mock.patch("torch.cuda.get_device_properties", return_value=gpu):
        from vllm.platforms.rocm import RocmPlatform
    RocmPlatform.get_device_capability = classmethod(lambda *_: DeviceCapability(9, 4))
    # These modules import GPU libraries once the platform is ROCm.
    for backend in ("TRITON_MLA", "ROCM_ATTN", "TRITON_ATTN", "TURBOQUANT"):
        AttentionBackendEnum[backend].get_class()
    triton_utils.tl.bfloat16 = None  # With no GPU, vLLM has only a placeholder for Triton.
    vllm.platforms._current_platform = _aiter_ops.current_platform = RocmPlatform()
    _aiter_ops.IS_AITER_FOUND = True
    _aiter_ops.rocm_aiter_ops.refresh_env_variables()


def select_backend(backend_name=None, **layer_options):
    """Return the name of a layer's backend. A draft is configured as in `load_dflash_model`."""
    config.attention_config = vllm.config.AttentionConfig(
        backend=SpeculativeConfig._parse_attention_backend(backend_name),
        use_non_causal=not layer_options.get("use_mla"),
    )
    with mock.patch("vllm.config.get_current_vllm_config", return_value=config):
        return get_attn_backend(
            dtype=torch.bfloat16, kv_cache_dtype="auto", **layer_options
        ).__name__


config = vllm.config.VllmConfig()
commands = [parse_serve_arguments(arguments) for arguments in json.loads(sys.argv[1])]
variables = {name: getattr(vllm.envs, name) for name in sys.argv[2:]}
simulate_mi300x()
speculative = commands[0]["speculative_config"]
backends = {
    "target": select_backend(head_size=576, use_mla=True),
    "draft": select_backend(speculative["attention_backend"], head_size=128),
    "draft by default": select_backend(head_size=128),
}
triton_mla = {
    draft_token_count: rocm_aiter_mla._asm_causal_verify_unsupported(
        8, 1 + draft_token_count, "auto", 1
    )
    for draft_token_count in (3, 4, speculative["num_speculative_tokens"])
}
results = {"variables": variables, "backends": backends, "triton_mla": triton_mla}
print(json.dumps({"commands": commands, **results}, default=str))
