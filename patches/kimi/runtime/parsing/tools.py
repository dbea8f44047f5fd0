"""The parser's representation of a tool that the request declares."""

from dataclasses import dataclass
from functools import cached_property

from .schemas import ArgumentsSchema


@dataclass(frozen=True)
class Tool:
    name: str
    parameters: object = None  # the JSON schema of the arguments, as the client sent it

    @cached_property
    def schema(self) -> ArgumentsSchema:
        """The analyzed schema. It is lazy, because agents declare many tools and call few."""
        return ArgumentsSchema(self.parameters)
