"""Decide, once for each device and format, whether kpatch's kernels or vLLM's write the cache."""

import logging
import os
import threading
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch

from .formats import QUANT_TILE, Layout
from .library import Library, Op
from .manifest import BuildManifest, get_device_architecture
from .rebuilt import INDEXER_OP, MLA_OP, get_rebuilt_ops
from .reference import Operands
from .self_check import has_different_layout, run_self_check

logger = logging.getLogger(__name__)

RouteKey = tuple[torch.device, str, bool]
"""The cache's device, vLLM's name of the format, and skip_scale."""


class RouteCache(dict[RouteKey, Op | None]):
    """A mapping that resolves each key on first use. The value None selects vLLM's kernel."""

    def __init__(self, resolve_route: Callable[[torch.device, str, bool], Op | None]) -> None:
        self._resolve_route = resolve_route

    def __missing__(self, key: RouteKey) -> Op | None:
        # The checks need real tensors and synchronize the device, so postpone them to a later call.
        if torch.compiler.is_compiling() or _is_capturing(key[0]):
            return None
        return self.setdefault(key, self._resolve_route(*key))


class Router:
    """The routes of both ops, for the libraries that are installed in `directory`."""

    def __init__(self, directory: Path) -> None:
        self.mla = RouteCache(partial(self._resolve_route, False))
        self.indexer = RouteCache(partial(self._resolve_route, True))
        self.libraries: dict[torch.device, Library | None] = {}
        """The library that passed its self-check on each device, or None if none did."""
        self._directory = directory
        self._lock = threading.Lock()
        self._warnings: set[str] = set()

    @cached_property
    def manifest(self) -> BuildManifest:
        return BuildManifest(self._directory)

    def _resolve_route(
        self, is_indexer: bool, device: torch.device, format_name: str, skip_scale: bool
    ) -> Op | None:
        if (INDEXER_OP if is_indexer else MLA_OP) in get_rebuilt_ops():
            return None
        with self._lock:
            if device not in self.libraries:
                self.libraries[device] = self._load_checked_library(device)
            library = self.libraries[device]
            if library is None:
                return None
            scale_rules = self.manifest.scale_rules
            layout = (
                scale_rules.get_indexer_layout(format_name)
                if is_indexer
                else scale_rules.get_mla_layout(format_name, skip_scale)
            )
            if layout is None:
                return None
            # Planning has verified that vLLM's wrappers call these ops with these arguments.
            vllm_writer = partial(call_vllm_op, torch.ops._C_cache_ops, format_name)
            if _is_gpu(device) and has_different_layout(vllm_writer, layout, library.fp8, device):
                self._warn_once(f" for {format_name!r}: vLLM's kernel writes a different layout")
                return None
            return library.ops[layout]

    def _load_checked_library(self, device: torch.device) -> Library | None:
        if is_disabled():
            self._warn_once(": KPATCH_KERNELS=0")
            return None
        try:
            architecture = self.manifest.select_architecture(device)
            if architecture is None:
                device_architecture = get_device_architecture(device)
                self._warn_once(
                    f": none was built for {device_architecture} (see `kpatch apply --arch`)"
                )
                return None
            library = self.manifest.load_library(architecture)
            run_self_check(library, device)
        except Exception as error:  # After any error, vLLM's kernels are still usable.
            self._warn_once(f": {error} (run `kpatch verify`)")
            return None
        logger.info("kpatch's %s cache kernels passed their self-check on %s", architecture, device)
        return library

    def _warn_once(self, reason: str) -> None:
        if reason not in self._warnings:
            self._warnings.add(reason)
            logger.warning("Using vLLM's cache kernels instead of kpatch's%s", reason)


def is_disabled() -> bool:
    return os.environ.get("KPATCH_KERNELS", "").strip().lower() in ("0", "false", "no", "off")


def call_vllm_op(ops: Any, format_name: str, layout: Layout, operands: Operands) -> object:
    """Call the cache op for `layout` in `ops`, a namespace with vLLM's op names and signatures."""
    keys, rope, cache, slots, scale = operands
    if layout.is_indexer:
        return ops.indexer_k_quant_and_cache(keys, cache, slots, QUANT_TILE, format_name)
    skip_scale = [True] if layout is Layout.FP8_UNSCALED else []
    return ops.concat_and_cache_mla(keys, rope, cache, slots, format_name, scale, *skip_scale)


def _is_gpu(device: torch.device) -> bool:
    return bool(device.type == "cuda")


def _is_capturing(device: torch.device) -> bool:
    if not _is_gpu(device):
        return False
    with torch.cuda.device(device):
        return bool(torch.cuda.is_current_stream_capturing())
