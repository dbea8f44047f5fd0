"""Generate seeded random schemas that the grammar enforces exactly, with valid values."""

import random
from collections.abc import Callable
from typing import NamedTuple

NAMES = ["path", "paths", "city", "id", "mode", "n", "a b", "größe", 'q"', "x-y.z", "type", "$ref"]
CHARACTERS = 'abc xyz012\n\t"\\/{}<é城😀'
PATTERNS = [
    (r"^[a-z][a-z0-9_]*$", ["a", "snake_2"]),
    (r"^[0-9]{3}-[0-9]{2,4}$", ["123-45", "000-0000"]),
    (r"^(GET|POST) /[^ ]*$", ["GET /", 'POST /a"b\\c']),
    (r"\.py$", ["a.py", "dir\n/é.py"]),
    (r"^https?://", ["http://", "https://example.org/?a=1"]),
    (r"^[^/]+/[^/]+$", ["a/b", "é\t/ "]),
    (r"^#?([0-9a-f]{3}){1,2}$", ["#fff", "00ff00"]),
    (r"^$|^x.?$", ["", "x", 'x"']),
    (r"ab+c", ["abc", "xxabbbcx"]),
    (r"^[à-ž城😀-🙏]{1,3}$", ["é", "城😀ž"]),
]
FORMATS = [
    ("date", "2031-02-28"),
    ("date-time", "2031-12-01T08:30:00.5+02:00"),
    ("uuid", "123e4567-e89b-12d3-a456-426614174000"),
    ("email", "a.b@example.org"),
    ("uri", "https://example.org/"),
]


class SchemaCase(NamedTuple):
    """A schema, and a function that returns a random valid value."""

    schema: object
    make_value: Callable[[], object]


class SchemaGenerator:
    def __init__(self, seed):
        self.rng = random.Random(seed)
        self._definitions = {}

    def make_tool(self):
        schema, make_value = self._make_object(0)
        return SchemaCase({**schema, "$defs": self._definitions}, make_value)

    def _make_any(self, depth):
        leaves = [
            self._make_string,
            self._make_sized_string,
            self._make_pattern,
            self._make_integer,
            self._make_number,
            self._make_enum,
        ]
        containers = [
            self._make_object,
            self._make_array,
            self._make_tuple,
            self._make_nullable,
            self._make_tagged_union,
            self._make_tree,
        ]
        containers += [self._make_reference, self._make_all_of, self._make_map]
        return self.rng.choice(leaves * 2 + [self._make_simple_type] + containers * (depth < 2))(
            depth + 1
        )

    def _make_text(self, minimum, maximum):
        size = self.rng.choice([minimum, maximum, self.rng.randint(minimum, maximum)])
        return "".join(self.rng.choices(CHARACTERS, k=size))

    def _make_case(self, schema, values):
        return SchemaCase(schema, lambda: self.rng.choice(values))

    def _make_string(self, _):
        return SchemaCase({"type": "string", "description": "Text"}, lambda: self._make_text(0, 12))

    def _make_sized_string(self, _):
        minimum, range_size = self.rng.choice([0, 1, 3, 9]), self.rng.choice([None, 0, 5, 20, 40])
        schema = {"type": "string", "minLength": minimum}
        schema |= {} if range_size is None else {"maxLength": minimum + range_size}
        return SchemaCase(
            schema,
            lambda: self._make_text(minimum, minimum + (9 if range_size is None else range_size)),
        )

    def _make_pattern(self, _):
        if self.rng.random() < 0.3:
            name, value = self.rng.choice(FORMATS)
            return self._make_case({"type": "string", "format": name}, [value])
        if self.rng.random() < 0.2:
            sized = {"pattern": "^v[0-9]+$", "minLength": 3, "maxLength": 5}
            return self._make_case({"type": "string", **sized}, ["v10", "v1234"])
        pattern, values = self.rng.choice(PATTERNS)
        return self._make_case({"type": "string", "pattern": pattern}, values)

    def _make_bounded(self, type_name, low, high, step):
        schema, values = (
            {"type": type_name},
            [low + step, high - step, type(step)((low + high) / 2)],
        )
        for keyword_suffix, bound, extreme in (
            ("Minimum", low, -(10**12)),
            ("Maximum", high, 10**12),
        ):
            keyword = self.rng.choice([keyword_suffix.lower(), f"exclusive{keyword_suffix}", None])
            schema |= {keyword: bound} if keyword else {}
            values += {None: [extreme], keyword_suffix.lower(): [bound]}.get(keyword, [])
        return self._make_case(schema, values)

    def _make_integer(self, _):
        low = self.rng.choice([-1000, -13, -1, 0, 1, 7, 95, 1999])
        return self._make_bounded("integer", low, low + self.rng.choice([2, 9, 88, 65535]), 1)

    def _make_number(self, _):
        low = self.rng.choice([-180, -2.75, -0.5, 0, 0.001, 1, 19.99])
        return self._make_bounded("number", low, low + self.rng.choice([0.25, 1, 360]), 1e-5)

    def _make_enum(self, _):
        pool = ["on", "off", "o", "", 'a"b', "城", 0, -1.5, True, None, [1, "a"], {"k": []}]
        pool += [250, 0.002, {"a": 1, "b": {"c": 20}}]
        values = self.rng.sample(pool, self.rng.randint(1, 5))
        if strings := [
            value for value in values if isinstance(value, str) and self.rng.random() < 0.5
        ]:
            return self._make_case({"type": "string", "enum": values}, strings)
        return self._make_case({"enum": values} if values[1:] else {"const": values[0]}, values)

    def _make_simple_type(self, _):
        any_values = [None, 1e30, "x", [[], {}], {"a": {"b": False}}]
        return self.rng.choice(
            [
                self._make_case({"type": "boolean"}, [True, False]),
                self._make_case({"type": ["integer", "null"]}, [None, -4]),
                self._make_case({}, any_values),
                self._make_case(True, any_values),
            ]
        )

    def _make_object(self, depth, names=NAMES):
        size = self.rng.choice([1, 2, 3, 4, 8] if depth == 0 else [0, 1, 2, 3])
        cases = {name: self._make_any(depth) for name in self.rng.sample(names, size)}
        required_rate = self.rng.choice([0, 0.5, 1])
        required = [name for name in cases if self.rng.random() < required_rate]
        properties = {name: case.schema for name, case in cases.items()}
        schema = {"type": "object", "properties": properties, "required": required}
        additional = self.rng.choice([False, False, None, {"type": "integer"}])
        if additional is not None and names is NAMES:
            schema["additionalProperties"] = additional

        def make_value():
            present = [name for name in cases if name in required or self.rng.random() < 0.6]
            self.rng.shuffle(present)
            value = {name: cases[name].make_value() for name in present}
            return value | ({"pathway": 1} if additional is not False and names is NAMES else {})

        return SchemaCase(schema, make_value)

    def _make_map(self, depth):
        schema, make_value = self._make_any(depth)
        keys = {"propertyNames": {"type": "string"}, "additionalProperties": schema}
        return SchemaCase({"type": "object", **keys}, lambda: {self._make_text(0, 4): make_value()})

    def _make_array(self, depth):
        item, make_value = self._make_any(depth)
        minimum, range_size = self.rng.choice([0, 0, 1, 3]), self.rng.choice([None, 0, 1, 2])
        schema = {"type": "array", "items": item, "minItems": minimum}
        schema |= {} if range_size is None else {"maxItems": minimum + range_size}
        sizes = [minimum, minimum + (2 if range_size is None else range_size)]
        return SchemaCase(schema, lambda: [make_value() for _ in range(self.rng.choice(sizes))])

    def _make_tuple(self, depth):
        cases = [self._make_any(depth), self._make_any(depth)]
        schema = {"type": "array", "prefixItems": [case.schema for case in cases], "items": False}
        return SchemaCase(
            schema, lambda: [case.make_value() for case in cases[: self.rng.randint(0, 2)]]
        )

    def _make_nullable(self, depth):
        schema, make_value = self._make_any(depth)
        nullable = {"anyOf": [schema, {"type": "null"}], "default": None}
        return SchemaCase(nullable, lambda: self.rng.choice([make_value(), None]))

    def _make_tagged_union(self, depth):
        cases = {tag: self._make_any(depth) for tag in ("add", "drop")}
        branches = [
            {"properties": {"op": {"const": tag}, tag: case.schema}, "required": ["op", tag]}
            for tag, case in cases.items()
        ]

        def make_value():
            tag = self.rng.choice(list(cases))
            return {tag: cases[tag].make_value(), "op": tag}

        return SchemaCase({"type": "object", "oneOf": branches}, make_value)

    def _make_all_of(self, depth):
        first, second = self._make_object(depth, NAMES[:4]), self._make_object(depth, NAMES[4:8])

        def make_value():
            return dict(sorted((first.make_value() | second.make_value()).items()))

        return SchemaCase({"allOf": [first.schema, second.schema]}, make_value)

    def _add_definition(self, schema):
        name = f"kind/{len(self._definitions)}"
        self._definitions[name] = schema
        return {"$ref": f"#/$defs/{name.replace('/', '~1')}"}

    def _make_reference(self, depth):
        schema, make_value = self._make_any(depth)
        return SchemaCase(self._add_definition(schema), make_value)

    def _make_tree(self, depth):
        leaf, make_value = self._make_any(depth)
        node = {"type": "object", "required": ["leaf"], "additionalProperties": False}
        reference = self._add_definition(node)
        node["properties"] = {"leaf": leaf, "more": {"type": "array", "items": reference}}
        return SchemaCase(
            reference, lambda: {"more": [{"leaf": make_value()}], "leaf": make_value()}
        )
