"""Validate each input item of /v1/responses only against the types that its `type` permits.

pydantic tries all of the more than 30 members of the union, and builds an error for each that
fails. A member whose `type` is another literal cannot match, so the union without it selects the
same member. If an item is invalid, vLLM's own validator runs on the complete list for the error.
"""

import functools
import operator
import types
from collections import defaultdict
from collections.abc import Callable
from typing import Annotated, Any, Literal, Union, cast, get_args, get_origin

from pydantic import BaseModel, TypeAdapter, field_validator
from typing_extensions import TypeAliasType, get_type_hints, is_typeddict

from ...prompt.tools import get_field
from ...request_context import get_current_options

# Other items keep the complete union, so that clients cannot create any number of adapters.
_COMMON_TYPES = (
    *("message", "reasoning", "function_call", "function_call_output"),
    *("custom_tool_call", "custom_tool_call_output"),
)


def create_input_validator() -> Any:
    """Return the validator to add to vLLM's request model."""
    return field_validator("input", mode="wrap", check_fields=False)(classmethod(_validate_items))


def _validate_items(model: Any, items: Any, validate: Callable[[Any], Any]) -> Any:
    options = get_current_options()
    if not (type(items) is list and items and options and options.server.mode.model_format):
        return validate(items)
    indexes_by_type = defaultdict(list)
    for index, item in enumerate(items):
        item_type = get_field(item, "type")
        indexes_by_type[item_type if item_type in _COMMON_TYPES else None].append(index)
    results = list(items)
    for item_type, indexes in indexes_by_type.items():
        try:
            validate_group = _build_validator(model, item_type)
            values = (validate_group if item_type else validate)([items[i] for i in indexes])
        except Exception:  # an invalid item, or a model that has no such validator
            break
        for index, value in zip(indexes, values, strict=True):
            results[index] = value
    else:
        return results
    return validate(items)


@functools.cache
def _build_validator(model: Any, item_type: str | None) -> Any:
    """Return a function that validates a list of `item_type`, or None without a type.

    Raise TypeError if the model's field cannot be validated in parts.
    """
    field, validators = model.model_fields["input"], model.__pydantic_decorators__.field_validators
    names = [name for validator in validators.values() for name in validator.info.fields]
    if field.metadata or names.count("input") > 1 or "*" in names:
        raise TypeError("`input` has other constraints or validators")
    if item_type is None:
        return None
    annotation = _narrow_type(field.annotation, item_type, is_item=False)
    return TypeAdapter(annotation, config=model.model_config).validate_python


def _narrow_type(annotation: Any, item_type: str | None, *, is_item: bool) -> Any:
    """Return `annotation` without the members of its items' union that reject `item_type`."""
    narrow = functools.partial(_narrow_type, item_type=item_type, is_item=is_item)
    origin, arguments = get_origin(annotation), get_args(annotation)
    if isinstance(annotation, TypeAliasType):
        return narrow(annotation.__value__)
    if origin is list and not is_item:
        return types.GenericAlias(list, narrow(arguments[0], is_item=True))
    if origin is Annotated:
        inner, *metadata = arguments
        if not is_item and any(type(value).__name__ != "FailFast" for value in metadata):
            raise TypeError("the list has a constraint, which may depend on all of its items")
        if (narrowed := narrow(inner)) is None or not is_item:
            return narrowed
        return operator.getitem(Annotated, (narrowed, *metadata))
    if origin in (Union, types.UnionType):
        members = tuple(filter(None, map(narrow, arguments)))
        return operator.getitem(Union, members) if members else None
    return None if is_item and item_type and _rejects_type(annotation, item_type) else annotation


def _rejects_type(member: Any, item_type: str) -> bool:
    if is_typeddict(member):
        annotation = get_type_hints(member).get("type")
    elif isinstance(member, type) and issubclass(member, BaseModel):
        field = cast(Any, member).model_fields.get("type")
        annotation = field.annotation if field else None
    else:
        return False
    return get_origin(annotation) is Literal and item_type not in get_args(annotation)
