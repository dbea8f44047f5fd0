"""The hooks that make vLLM select kpatch's parser classes and the Python front end."""

import ast
from collections.abc import Iterator
from functools import partial

from kpatch import Tree
from kpatch.api.hooks import (
    Decorate,
    Hook,
    Prepend,
    Shape,
)
from kpatch.api.hooks.symbol_lookup import find_module_path, read_source

from .targets import (
    REMOVE_WITH_PATCH,
    UNTIL_0_35,
)

_PARSERS_PACKAGE = "kimi.runtime.serving.vllm_parsers"


def _find_bypassed_files(package: str, tree: Tree) -> dict[str, str]:
    """Return the files of the Kimi parsers in the registry of `package`, each with the reason.

    As at run time, a parser belongs to a format if its class name starts with the format's name.
    """
    from ..runtime.server_config import ENCODER_FORMAT, TEMPLATE_FORMAT

    reasons: dict[str, str] = {}
    for name, module, class_name in _iter_registered_parsers(tree, package):
        for model_format in (TEMPLATE_FORMAT, ENCODER_FORMAT):
            if not class_name.startswith(model_format.name):
                continue
            reason = (
                f"the name `{name}` selects kpatch's parser"
                if model_format.has_kpatch_parsers
                else f"kpatch parses the output for `{name}`, and only the methods that prepare "
                "a request or control its grammar still run"
            )
            # `parser.NAME` has the class that combines the tool and reasoning parsers.
            paths = (find_module_path(tree, m) for m in (f"{package}.{module}", f"parser.{name}"))
            reasons |= dict.fromkeys(filter(None, paths), reason)
    return reasons


def _iter_registered_parsers(tree: Tree, package: str) -> Iterator[tuple[str, str, str]]:
    """Yield each `name: (module, class_name)` entry of the tables in `package`."""
    path = find_module_path(tree, package)
    for node in ast.walk(ast.parse(read_source(tree, path) if path else "")):
        for entry in zip(node.keys, node.values, strict=True) if isinstance(node, ast.Dict) else ():
            match entry:
                case (
                    ast.Constant(str(name)),
                    ast.Tuple([ast.Constant(str(module)), ast.Constant(str(class_name))]),
                ):
                    yield name, module, class_name


PARSER_HOOKS = (
    *(
        Hook(
            f"{kind}-parser",
            why=f"The name `kimi_k2` must select kpatch's class in the {kind} parser registry.",
            remove_when=REMOVE_WITH_PATCH,
            runtime=f"{_PARSERS_PACKAGE}.registry as kimi_registry",
            shapes=(
                Shape(
                    f"{registry}.get_{kind}_parser",
                    Decorate(f"kimi_registry.wrap_{kind}_parser_lookup"),
                    takes=("name: str",),
                ),
            ),
            bypasses=partial(_find_bypassed_files, registry.partition(".")[0]),
        )
        for kind, registry in (
            ("tool", "tool_parsers.abstract_tool_parser:ToolParserManager"),
            ("reasoning", "reasoning.abs_reasoning_parsers:ReasoningParserManager"),
        )
    ),
    Hook(
        "one-parser",
        why="Callers that other hooks do not cover need one state machine instead of two parsers.",
        remove_when=REMOVE_WITH_PATCH,
        runtime=f"{_PARSERS_PACKAGE}.unified as kimi_unified",
        shapes=(
            Shape(
                "parser.parser_manager:ParserManager.get_parser",
                Decorate("kimi_unified.wrap_parser_factory"),
            ),
        ),
    ),
    Hook(
        "python-front-end",
        why=(
            "With VLLM_USE_RUST_FRONTEND=auto, vLLM would select the Rust front end for Kimi, "
            "which bypasses every Kimi patch."
        ),
        remove_when=REMOVE_WITH_PATCH,
        runtime=f"{_PARSERS_PACKAGE}.registry as kimi_registry",
        shapes=(
            Shape(
                "entrypoints.launchers.frontend_selection:outside_rollout_scope",
                Prepend(
                    "if reason := kimi_registry.get_python_frontend_reason(args, facts):\n"
                    "    return reason"
                ),
                takes=("args: argparse.Namespace", "facts: ModelFacts"),
            ),
            Shape("entrypoints.cli.serve:ServeSubcommand", UNTIL_0_35),
        ),
    ),
)
"""The hooks of kimi-parsers."""
