"""Log the active patches, and export them in the metric `kpatch_info`.

This code must never prevent a server from starting, or disclose a file path.
"""

import functools
import importlib
import logging
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from kpatch.api.hooks.declared import AttachedAttribute, Call, around, skipped_hooks

from .record_reader import read_identity
from .surface import EngineConfig

logger = logging.getLogger(__name__)

_STORE = Path(__file__).parents[1]
_ARGUMENTS = AttachedAttribute[Any]("arguments")
_SKIPPED_HOOK_REASON = "this hook for speed did not fit this vLLM, and a newer kpatch may have it"


class _Report(NamedTuple):
    fingerprint: str
    active: list[str]
    inactive: dict[str, str]
    """Maps a patch id or `id:hook` to the reason why it is inactive."""
    model_name: str


_reports: list[_Report | None] = []
"""The cached report of this process. A later `kpatch apply` must not change it."""


@around
def attach_arguments(convert: Call) -> object:
    """Wrap `EngineArgs.from_cli_args` to attach the server's arguments to its result."""
    engine_arguments = convert()
    if "tool_call_parser" in vars(convert["args"]):
        _ARGUMENTS.set(engine_arguments, convert["args"])
    return engine_arguments


@around
def report_patches(create_config: Call) -> object:
    """Wrap `create_engine_config` to log the report after the model is known, before it loads."""
    config: EngineConfig = create_config()
    if arguments := _ARGUMENTS.get(create_config["self"], None):
        model_name = str(config.model_config.served_model_name)
        _get_report(lambda: find_inactive_reasons(arguments, config), model_name)
    return config


@around
def register_metric(mount_metrics: Call) -> object:
    """Wrap `attach_router` of the /metrics route to register `kpatch_info`."""
    result = mount_metrics()
    _add_metric()
    return result


@functools.cache
def _add_metric() -> None:
    """Create the gauge, and the metrics of each `counters` module.

    If a program builds the engine config itself, all patches count as active.
    """
    # Import late, because vLLM must first set the directory for its metrics.
    from prometheus_client import Gauge

    if not (report := _get_report(dict)):
        return
    labels = {
        "fingerprint": report.fingerprint,
        "patches": ",".join(report.active),
        "inactive": " | ".join(_group_by_reason(report.inactive)),
    }
    description = (
        "The kpatch patches that are active in this server, and the inactive ones with reasons."
    )
    # Several API servers share their metrics. This mode merges samples with equal labels.
    Gauge("kpatch_info", description, list(labels), multiprocess_mode="livemax").labels(
        **labels
    ).set(1)
    for name in _iter_module_names("counters"):
        try:
            _import_module(name).create_counters(report.model_name, report.active)
        except Exception as error:
            logger.warning("kpatch: cannot create the counters of %s (%r).", name, error)


def _iter_module_names(stem: str) -> Iterator[str]:
    """Yield the name of each installed module `stem`, relative to kpatch's package in vLLM."""
    for path in sorted(_STORE.rglob(f"{stem}.py")):
        yield ".".join(path.relative_to(_STORE).with_suffix("").parts)


def _import_module(name: str) -> ModuleType:
    return importlib.import_module(f"vllm.{_STORE.name}.{name}")


def find_inactive_reasons(arguments: object, config: object) -> dict[str, str]:
    """Return the reason why each inactive patch is inactive, from the `activity` modules."""
    reasons: dict[str, str] = {}
    for name in _iter_module_names("activity"):
        try:
            reasons |= _import_module(name).inactive(arguments, config)
        except Exception as error:
            package = name.partition(".")[0]
            logger.warning("kpatch: cannot determine whether %s is active (%r).", package, error)
    return reasons


def _get_report(find_reasons: Callable[[], dict[str, str]], model_name: str = "") -> _Report | None:
    if not _reports:
        _reports.append(_build_and_log_report(find_reasons, model_name))
    return _reports[0]


def _build_and_log_report(
    find_reasons: Callable[[], dict[str, str]], model_name: str
) -> _Report | None:
    try:
        fingerprint, applied = read_identity()
        skipped = [f"{patch}:{hook}" for patch, hooks in skipped_hooks().items() for hook in hooks]
    except (OSError, ValueError, LookupError, TypeError, ImportError) as error:
        logger.warning(
            "kpatch: its record is unreadable (%s). Run `kpatch status`.", type(error).__name__
        )
        return None
    reasons = {patch: reason for patch, reason in find_reasons().items() if patch in applied}
    active = [patch for patch in applied if patch not in reasons]
    reasons |= {hook: _SKIPPED_HOOK_REASON for hook in skipped if hook.rpartition(":")[0] in active}
    logger.info("kpatch: fingerprint %s, patches %s", fingerprint, ", ".join(active))
    for line in _group_by_reason(reasons):
        logger.warning("kpatch: not active: %s", line)
    return _Report(fingerprint, active, reasons, model_name)


def _group_by_reason(reasons: dict[str, str]) -> list[str]:
    return [
        f"{','.join(sorted(name for name in reasons if reasons[name] == reason))}: {reason}"
        for reason in dict.fromkeys(reasons.values())
    ]
