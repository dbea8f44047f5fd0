"""Edit vLLM's op wrappers so that they try kpatch's kernels first."""

from collections.abc import Sequence

import libcst as cst

from kpatch.api.nodes import Call, Function

_VLLM_LINE_LENGTH = 88


def insert_kpatch_call(
    wrapper: Function, required: Sequence[str], optional: Sequence[str] = ()
) -> None:
    """Insert `if cache_ops.NAME(...): return` before each call of vLLM's op in `wrapper`.

    `required` and `optional` list the op's arguments in the order of its schema.
    """
    for call in wrapper.calls(f"torch.ops._C_cache_ops.{wrapper.name}"):
        depth = _get_tail_call_depth(wrapper, call)
        arguments, conditions = _read_arguments(wrapper, call, required, optional)
        condition_prefix = " and ".join([*conditions, f"cache_ops.{wrapper.name}("])
        argument_text = ", ".join(arguments)
        if 4 * depth + len(f"if {condition_prefix}{argument_text}):") > _VLLM_LINE_LENGTH:
            argument_text = f"\n    {argument_text}\n"
        call.enclosing_statement.insert_before(
            f"if {condition_prefix}{argument_text}):\n    return"
        )


def _get_tail_call_depth(wrapper: Function, call: Call) -> int:
    """Return the indentation depth of `call`.

    Raise drift if code runs after the call, because an early return would skip that code.
    """
    parents = wrapper.document.iter_ancestors(call.node)
    node = next(parents)
    is_tail_call = isinstance(node, (cst.Expr, cst.Return))
    depth = 0
    while is_tail_call and (parent := next(parents)) is not wrapper.node:
        if isinstance(parent, (cst.IndentedBlock, cst.SimpleStatementLine)):
            is_tail_call = parent.body[-1] is node
            depth += isinstance(parent, cst.IndentedBlock)
        else:
            is_tail_call = isinstance(parent, (cst.If, cst.Else, cst.With))
        node = parent
    if not is_tail_call:
        raise call.drift("expected the op's call to end the wrapper, found more code after it")
    return depth


def _read_arguments(
    wrapper: Function, call: Call, required: Sequence[str], optional: Sequence[str]
) -> tuple[list[str], list[str]]:
    """Return the known arguments, and conditions that each other argument has its default value."""
    if any(argument.star for argument in call.node.args):
        raise call.drift("expected plain arguments, found `*` or `**`")
    known_arguments: dict[str, str] = {}
    conditions = []
    for position, argument in enumerate(call.node.args):
        code = wrapper.document.get_code(argument.value)
        name = required[position] if position < len(required) else code
        if argument.keyword:
            name = argument.keyword.value
        elif code != name and code in wrapper.parameters:
            raise call.drift(f"expected `{name}` as argument {position + 1}, found `{code}`")
        if name in required or name in optional:
            known_arguments[name] = code
        else:
            conditions.append(_build_default_condition(wrapper, call, code))
    if missing := [name for name in required if name not in known_arguments]:
        raise call.drift(f"expected the argument `{missing[0]}`, found none")
    names = [name for name in (*required, *optional) if name in known_arguments]
    return [known_arguments[name] for name in names], conditions


def _build_default_condition(wrapper: Function, call: Call, name: str) -> str:
    parameters = wrapper.node.params
    for parameter in (*parameters.params, *parameters.kwonly_params):
        if parameter.name.value == name and parameter.default:
            default = wrapper.document.get_code(parameter.default)
            return f"{name} {'is' if default in ('None', 'True', 'False') else '=='} {default}"
    raise call.drift(f"expected a known argument or a parameter with a default, found `{name}`")
