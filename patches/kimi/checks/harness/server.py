"""Construction of vLLM's API server as `vllm serve` does it, but with the fake engine core."""

import contextlib
import functools
import inspect
import os
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import torch
from transformers import dynamic_module_utils
from vllm import AsyncEngineArgs, ModelRegistry
from vllm.platforms import current_platform

from ...._lookup import import_defining_module, import_definition
from .fake_engine import ScriptedCore
from .model import ARCHITECTURE

MODEL_NAME = "kimi"


class ServerComponents(NamedTuple):
    app: Any
    core: ScriptedCore
    config: Any


_build_app = import_definition("entrypoints.launchers.app:build_app", containing="supported_tasks")
_init_state = import_definition("entrypoints.launchers.api_server.app_state:init_app_state")
_add_options = import_defining_module("entrypoints.common.cli_args:FrontendArgs").make_arg_parser
_Options = import_definition("utils.argparse_utils:FlexibleArgumentParser")
_Engine = import_definition("v1.engine.async_llm:AsyncLLM")
_CoreClient = import_definition("v1.engine.core_client:EngineCoreClient")
_Platform: Any = import_definition("platforms.interface:UnspecifiedPlatform")


class _FakePlatform(_Platform):  # type: ignore[misc]
    device_type = "cpu"


class _FakeModel(torch.nn.Module):  # type: ignore[misc]
    """An empty model. Registering it as a class avoids vLLM's slow model inspection."""

    def __init__(self, vllm_config: Any, prefix: str = "") -> None: ...
    def embed_input_ids(self, input_ids: Any) -> None: ...
    def forward(self, input_ids: Any, positions: Any) -> None: ...
    def compute_logits(self, hidden_states: Any) -> None: ...


ModelRegistry.register_model(ARCHITECTURE, _FakeModel)


@functools.cache
def _get_module_cache() -> tempfile.TemporaryDirectory[str]:
    """Return the process's module cache. transformers imports code only from its first cache."""
    return tempfile.TemporaryDirectory(prefix="kpatch-modules-")


@contextlib.contextmanager
def isolate_vllm() -> Iterator[Path]:
    """Hide this machine's GPU, API key and caches from vLLM. Yield a temporary directory."""
    with contextlib.ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="kpatch-server-")))
        stack.enter_context(mock.patch.dict(os.environ, VLLM_CACHE_ROOT=f"{directory}/vllm"))
        os.environ.pop("VLLM_API_KEY", None)
        module_cache_patch = mock.patch.object(
            dynamic_module_utils, "HF_MODULES_CACHE", _get_module_cache().name
        )
        stack.enter_context(module_cache_patch)
        # Change the object's class, because every vLLM module has imported this same object.
        stack.callback(setattr, current_platform, "__class__", type(current_platform))
        current_platform.__class__ = _FakePlatform
        yield directory


async def start_server(
    model: Path,
    reasoning: str | None = "kimi_k2",
    tool: str | None = "kimi_k2",
    flags: Sequence[str] = (),
    log_stats: bool = False,
) -> ServerComponents:
    """Build a server for the model directory `model`. Call this inside `isolate_vllm`.

    `reasoning` and `tool` are parser names, and `flags` are further `vllm serve` options.
    """
    flags = [*flags, "--model", str(model), "--served-model-name", MODEL_NAME, "--dtype", "float32"]
    flags += ["--enforce-eager", "--trust-remote-code"]
    flags += ["--reasoning-parser", reasoning] if reasoning else []
    flags += ["--tool-call-parser", tool, "--enable-auto-tool-choice"] if tool else []
    arguments = _add_options(_Options()).parse_args(flags)
    config = AsyncEngineArgs.from_cli_args(arguments).create_engine_config()
    if config.model_config.architectures == [ARCHITECTURE]:
        config.model_config.hf_text_config.model_type = "kimi_k2"  # Selects Kimi's tool call ids.
    core = ScriptedCore()
    with mock.patch.object(_CoreClient, "make_async_mp_client", return_value=core):
        core.llm = _Engine(config, executor_class=None, log_stats=log_stats)
    app = _build_app(arguments, **_get_task_arguments(_build_app))
    # Replaces the uvicorn server, on which vLLM sets an exit flag if the engine dies.
    app.state.server = SimpleNamespace()
    await _init_state(core.llm, app.state, arguments, **_get_task_arguments(_init_state))
    return ServerComponents(app, core, config)


def _get_task_arguments(function: Any) -> dict[str, tuple[str, ...]]:
    """Return the `supported_tasks` keyword argument if `function` has that parameter."""
    has_parameter = "supported_tasks" in inspect.signature(function).parameters
    return {"supported_tasks": ("generate",)} if has_parameter else {}
