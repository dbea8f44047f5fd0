"""Decide whether a chat template or encoder renders the turns of a conversation independently.

The history cache requires these properties:

- The output is a header, then each message, then a trailer.
- The header and the trailer depend only on the options and on the first message.
- A message depends only on the options, on the other messages of its turn and, in a template, on
  whether an answer follows it. An answer is an assistant message without tool calls.
"""

import functools
import hashlib
import inspect
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jinja2 import nodes
from transformers.utils import chat_template_utils

# K3's encoder is a Python program, so its properties cannot be proven at run time.
REVIEWED_ENCODER_DIGESTS = frozenset(
    {
        "f28ea66e2d862a2a5814970b2ce40c2f7d8296ff09aed90a7e7def689b906944",  # tokenization_kimi.py
        "b9cb7ae100fed34b9337f80dacee5abbf7e261fe9b74bc0e76366701d46f5333",  # first encoding_k3.py
        "49ff03305fdc4be26867972788d36150b67f8a9e852e62bb7959d87482223676",  # second encoding_k3.py
    }
)
# Results of `compute_structure_digest`. Each structure splits the messages after the last answer.
REVIEWED_STRUCTURE_DIGESTS = frozenset(
    {
        "70db06a86608e6cadb8edfdf7072f738815da683d4ec5fa3db5d2092f9e7adc9",  # K2.5
        "f795b898c80b2b3d7ad6a2593a959ac7779fb88913ba017c744d9d9cb2a431cc",  # K2.6
    }
)

# Missing are assignments to a namespace, `break`, `continue`, call blocks and extensions.
_PURE_NODES = (
    *(nodes.Output, nodes.If, nodes.For, nodes.Assign, nodes.AssignBlock, nodes.Literal),
    *(nodes.Name, nodes.Getattr, nodes.Getitem, nodes.Slice, nodes.Call, nodes.Keyword, nodes.Pair),
    *(nodes.BinExpr, nodes.UnaryExpr, nodes.CondExpr, nodes.Concat, nodes.Compare, nodes.Operand),
    nodes.Test,
)
_PURE_FILTERS = frozenset(
    {
        *("default", "first", "items", "join", "last", "length", "list", "lower", "rejectattr"),
        *("replace", "safe", "selectattr", "string", "tojson", "trim", "upper"),
    }
)
_PURE_GLOBALS = frozenset({"range", "raise_exception"})
_OUTPUT_NODES = (nodes.Output, nodes.If, nodes.Expr, nodes.Helper)
_FIRST_MESSAGE = nodes.Getitem(nodes.Name("messages", "load"), nodes.Const(0), "load")


def is_local_encoder(tokenizer: Any) -> bool:
    return get_encoder_digests(tokenizer) <= REVIEWED_ENCODER_DIGESTS


def get_encoder_digests(tokenizer: Any) -> set[str]:
    """Return the SHA-256 of each file that contains a part of the tokenizer's chat encoder."""
    methods = (vars(base).get("apply_chat_template") for base in type(tokenizer).__mro__)
    apply = next(
        inspect.unwrap(method)
        for method in methods
        if method and not method.__module__.startswith("vllm.")
    )
    functions = (apply, apply.__globals__.get("build_chat_segments", apply))
    paths = (Path(inspect.getfile(function)) for function in functions)
    return {hashlib.sha256(path.read_bytes()).hexdigest() for path in paths}


def is_local_template(source: str) -> bool:
    return compute_structure_digest(source) in REVIEWED_STRUCTURE_DIGESTS


@functools.lru_cache(maxsize=8)
def compute_structure_digest(source: str) -> str:
    """Return a digest of the statements in the template `source` that can relate two messages.

    It omits the bodies of pure loops, and the statements before and after the loops that read only
    options. A template whose text or macros were edited therefore keeps its digest.
    """
    environment = chat_template_utils._compile_jinja_template(source).environment
    tree = environment.parse(source)
    macros = [node for node in tree.body if isinstance(node, nodes.Macro)]
    statements = [node for node in tree.body if not isinstance(node, nodes.Macro)]
    # Jinja gives the body of a loop its own scope.
    assignments = (node for node in statements if not isinstance(node, nodes.For))
    variables = {"messages", "self"}.union(*(_get_names(node, "store") for node in assignments))
    impure_names = variables | {"loop"} | environment.globals.keys() - _PURE_GLOBALS

    def is_pure(roots: list[Any]) -> bool:
        return all(_is_pure_node(node, impure_names) for root in roots for node in _walk(root))

    if not is_pure([node for macro in macros for node in macro.iter_child_nodes()]):
        return ""
    loops = [node for node in statements if isinstance(node, nodes.For) and is_pure(node.body)]
    for loop in loops:
        loop.body = []
    indexes = [index for index, node in enumerate(statements) if node in loops] or [0]
    structure = [
        node
        for index, node in enumerate(statements)
        if indexes[0] <= index <= indexes[-1]
        or _get_names(node, "load") & variables
        or not all(isinstance(child, _OUTPUT_NODES) for child in _walk(node))
    ]
    return hashlib.sha256(repr(structure).encode()).hexdigest()


def _walk(root: nodes.Node) -> Iterator[nodes.Node]:
    yield root
    yield from root.find_all(nodes.Node)


def _get_names(root: nodes.Node, context: str) -> set[str]:
    """Return the names that `root` reads or assigns, except for reads of `messages[0]`."""
    if root == _FIRST_MESSAGE:
        return set()
    if isinstance(root, nodes.Name):
        return {root.name} if root.ctx == context else set()
    return set().union(*(_get_names(child, context) for child in root.iter_child_nodes()))


def _is_pure_node(node: nodes.Node, impure_names: set[str]) -> bool:
    if isinstance(node, nodes.Filter):
        return node.name in _PURE_FILTERS
    if isinstance(node, nodes.Name):
        return node.name not in impure_names
    return isinstance(node, _PURE_NODES)
