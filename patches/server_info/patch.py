"""Report a running server's active patches in its log and in the metric `kpatch_info`.

Common mistakes are a server that was not restarted, that uses another environment, or that lacks a
flag that a patch needs. The log and the routes of a stock server do not show these. `kpatch verify
--url` reads the metric.
"""

from pathlib import Path

from kpatch import Check, Inapplicable, Tree
from kpatch.api.hooks import Decorate, Has, Hook, Shape
from kpatch.api.hooks.symbol_lookup import find_definition

EDITS = "The conversion of the server's arguments to the engine config, and the /metrics route."
UPSTREAM = "It reports kpatch's patches, so vLLM will never have it."
REMOVE_WHEN = "No other patch is left."
CHECKS = (Check("server-info", script=Path(__file__).with_name("check.py")),)

_RUNTIME = "server_info.reporting as kpatch_server_info"
_OPTIONS = "engine.arg_utils:EngineArgs"

HOOKS = (
    Hook(
        "arguments",
        why="The engine arguments omit the server's arguments, such as the tool parser.",
        remove_when=REMOVE_WHEN,
        runtime=_RUNTIME,
        shapes=(
            Shape(
                f"{_OPTIONS}.from_cli_args",
                Decorate("kpatch_server_info.attach_arguments"),
                takes=("args: argparse.Namespace",),
            ),
        ),
    ),
    Hook(
        "report",
        why="The model is known here, and its weights are not yet loaded.",
        remove_when=REMOVE_WHEN,
        runtime=_RUNTIME,
        shapes=(
            Shape(
                f"{_OPTIONS}.create_engine_config", Decorate("kpatch_server_info.report_patches")
            ),
        ),
    ),
    Hook(
        "announce",
        why="Every API server calls this once at startup, after its metrics are set up.",
        remove_when=REMOVE_WHEN,
        runtime=_RUNTIME,
        shapes=(
            Shape(
                "entrypoints.serve.instrumentator.metrics:attach_router",
                Has("get_prometheus_registry()"),  # Every router has an `attach_router`.
                Decorate("kpatch_server_info.register_metric"),
            ),
        ),
    ),
)


def edit(tree: Tree) -> None:
    if find_definition(tree, "entrypoints.openai.api_server:mount_metrics"):
        raise Inapplicable("this vLLM predates the metrics router")
