"""Report the chat template that vLLM selects for a request."""

from collections.abc import Mapping
from typing import Any, TypeVar

T = TypeVar("T")

SOURCES_ARGUMENT = "kpatch_template_sources"
"""The key of a list in the template arguments. No other data reaches the template's thread."""


class TemplateSources(list[str]):
    """A list that a request's JSON cannot contain."""


def record_source(result: T, source: str, arguments: Mapping[str, Any]) -> T:
    """Append `source` to the request's `TemplateSources`, and return `result`."""
    if isinstance(sources := arguments.get(SOURCES_ARGUMENT), TemplateSources):
        sources.append(source)
    return result
