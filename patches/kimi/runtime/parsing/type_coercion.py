"""Coerces top-level argument values to the types that the schema allows, if that is lossless."""

import json

from .json_scanner import MemberScanner, extract_embedded_json, infer_type_from_prefix, parse_json
from .schemas import ArgumentsSchema, ValueConstraint, get_json_type


def coerce_value(literal: str, constraint: ValueConstraint) -> str:
    """Return the JSON text `literal`, converted to an allowed type if necessary and possible."""
    value = parse_json(literal)
    json_type = get_json_type(value)
    if json_type in constraint.types:
        return literal
    if json_type in ("integer", "number", "boolean") and "string" in constraint.types:
        return json.dumps(literal)
    if json_type == "string" and (embedded_json := extract_embedded_json(literal)):
        value = parse_json(embedded_json)
        # A client that expects an integer may reject 1.0.
        json_type = "number" if isinstance(value, float) else get_json_type(value)
        if json_type in constraint.types:
            return embedded_json.strip()
    return literal


def decode_double_encoded(arguments: str) -> str:
    """Return the object that the JSON string `arguments` contains, or `arguments` unchanged."""
    embedded_json = (extract_embedded_json(arguments) or "").strip()
    return embedded_json if embedded_json.startswith("{") else arguments


def can_need_coercion(first_char: str, constraint: ValueConstraint) -> bool:
    """Return whether a value that starts with `first_char` may need to be coerced."""
    json_type = infer_type_from_prefix(first_char)
    if json_type in constraint.types:
        return False
    return json_type == "string" or (
        json_type in ("number", "boolean") and "string" in constraint.types
    )


class TypeCoercer:
    """Streams a call's arguments, and buffers only a value that may need to be coerced."""

    def __init__(self, schema: ArgumentsSchema) -> None:
        self.has_coerced = False
        self._schema = schema
        self._scanner = MemberScanner(object_depth=1)
        self._expects_value = False
        self._pending: list[str] = []

    @property
    def is_open(self) -> bool:
        return self._scanner.is_open

    def write(self, text: str) -> str:
        """Consume the next `text` of the arguments, and return the text that can be emitted."""
        scanner = self._scanner
        is_in_streamed_string = (
            scanner.in_value and scanner.string_scanner.in_string and not self._pending
        )
        if is_in_streamed_string and not scanner.string_scanner.is_affected_by(text):
            return text
        output: list[str] = []
        for role, token in scanner.scan_text(text):
            if role != "value":
                self._expects_value = role == "colon"
                output += (self._flush_value(), token)
            elif self._pending:
                self._pending.append(token)
            elif self._expects_value and (value_prefix := token.lstrip()):
                self._expects_value = False
                if can_need_coercion(value_prefix[0], self._schema.get_constraint(scanner.key)):
                    self._pending.append(value_prefix)
                    token = token.removesuffix(value_prefix)
                output.append(token)
            else:
                output.append(token)
        return "".join(output)

    def close(self) -> str:
        """Return the buffered value unchanged. It has no delimiter, so it may be incomplete."""
        return "".join(self._pending)

    def _flush_value(self) -> str:
        if not self._pending:
            return ""
        text, self._pending = "".join(self._pending), []
        literal = text.rstrip()
        coerced = coerce_value(literal, self._schema.get_constraint(self._scanner.key))
        self.has_coerced |= coerced != literal
        return coerced + text[len(literal) :]
