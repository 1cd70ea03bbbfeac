"""Seeded random JSON schemas, and a judge of replies that shares no code with the product."""

import json
from decimal import Decimal

import jsonschema

PATTERNS = [
    r"^\d{5}$",
    r"^\w+\s\w$",
    r"^[^a-y]{2,4}$",
    r"^.{3}$",
    r"\d",
    r"^ab",
    r"[xyz]$",
    r"^(a|bc)+?-\D$",
    r"^a$|^b\.$",
    r'^["\\/]{2}$',
    r"^(?:\S\W){1,2}$",
    r"^(a*b?)*c$",
    r"^(?!a)(?=.*\d)[a-c\d]{2,3}$",
    r"^[é-ü北]\t?[\d-]$",
    r"^(?!^[-+.]*$)[+-]?0*\d{0,2}\.?\d{0,2}$",
]
FORMATS = ["date", "time", "date-time", "uuid", "ipv4", "ipv6", "email"]
SCALARS = [None, True, False, 0, 1, -7, 2.5, 12, "", "a", 'say "hi"', "北京", "a\\b\n", "12345"]
NAMES = ["a", "b", "id", "a b", "naïve", 'q"', "root", "x/y"]
BOUNDS = [0, 1, -1, 0.5, -2.25, 0.001, 10, 99, 100.75, -300, 1e6, 2**53 - 1]


class RandomSchemas:
    def __init__(self, random):
        self.random = random
        self.definitions = {}

    def document(self, make=None):
        self.definitions = {}
        schema = (make or self.schema)(2)
        return {**schema, "$defs": self.definitions} if self.definitions else schema

    def schema(self, depth):
        makers = [self.number, self.string, self.listed, self.several_types]
        if depth:
            makers += [self.object, self.object, self.array, self.combined, self.combined, self.reference]
        schema = self.random.choice(makers)(depth)
        if schema.keys() & {"properties", "pattern", "minimum", "items"} and self.maybe(0.15):
            schema.pop("type", None)
        return schema

    def maybe(self, share=0.5):
        return self.random.random() < share

    def some(self, share=0.5, **keywords):
        return {keyword: value for keyword, value in keywords.items() if self.maybe(share)}

    def limits(self):
        low, high = sorted(self.random.sample(BOUNDS, 2))
        names = (self.random.choice([side, f"exclusive{side.title()}"]) for side in ("minimum", "maximum"))
        return self.some(0.75, **dict(zip(names, (low, high), strict=True)))

    def number(self, depth):
        step = self.some(0.2, multipleOf=self.random.choice([2, 3, 10, 0.5, 0.01]))
        return {"type": self.random.choice(["number", "integer"]), **self.limits(), **step}

    def string(self, depth):
        if self.maybe(0.2):
            return {"type": "string", "format": self.random.choice(FORMATS)}
        lengths = self.some(minLength=self.random.randint(1, 3)) | self.some(
            0.8, maxLength=self.random.randint(5, 9)
        )
        return {"type": "string", **lengths, **self.some(0.6, pattern=self.random.choice(PATTERNS))}

    def listed(self, depth):
        values = self.random.sample([*SCALARS, [1, "a"], {"k": None}], 5)
        if self.maybe(0.25):
            return {"const": values[0]}
        return {"enum": values, **self.some(0.3, type=["string", "integer"], minLength=1, maximum=1)}

    def several_types(self, depth):
        kinds = self.random.sample(["null", "boolean", "integer", "number", "string"], 2)
        return {**self.string(0), **self.limits(), "type": kinds}

    def array(self, depth):
        if self.maybe(0.15):
            return {"type": "array", "items": {"enum": self.random.sample(SCALARS, 3)}, "uniqueItems": True}
        first = [self.schema(depth - 1) for _ in range(2 * self.maybe(0.3))]
        schema = {"type": "array", "items": self.schema(depth - 1), "maxItems": self.random.randint(2, 3)}
        if first:
            schema |= {"prefixItems": first, **self.some(items=False)}
        return schema | self.some(minItems=self.random.randint(1, 2))

    def object(self, depth):
        names = self.random.sample(NAMES, self.random.randint(1, 3))
        schema = {"type": "object", "required": [name for name in names if self.maybe(0.7)]}
        if self.maybe(0.1):
            return {**schema, "maxProperties": 3}
        schema["properties"] = {name: self.schema(depth - 1) for name in names}
        if self.maybe(0.15):
            keys = self.random.choice(
                [{"propertyNames": {"maxLength": 5}}, {"patternProperties": {r"^n\d$": {"type": "null"}}}]
            )
            return {**schema, "additionalProperties": self.number(0), "maxProperties": 4, **keys}
        return schema | self.some(additionalProperties=False) | self.some(0.15, minProperties=1)

    def combined(self, depth):
        match self.random.choice(["anyOf", "oneOf", "beside", "allOf", "tagged", "either", "not", "if"]):
            case "anyOf" | "oneOf" as keyword:
                return {keyword: [self.schema(depth - 1) for _ in range(self.random.randint(2, 3))]}
            case "beside":
                keyword = self.random.choice(["anyOf", "oneOf"])
                return {"type": "number", keyword: [self.limits(), self.limits()]}
            case "allOf":
                return {"allOf": [self.object(depth), {"properties": {"z": self.number(0)}}]}
            case "tagged":
                tags = [{"kind": {"const": tag}, "value": self.schema(depth - 1)} for tag in "ab"]
                return {
                    "oneOf": [{"properties": each, "required": list(each), "type": "object"} for each in tags]
                }
            case "either":
                keyword = self.random.choice(["anyOf", "oneOf"])
                properties = {"a": self.number(0), "b": self.string(0)}
                return {
                    "type": "object",
                    "properties": properties,
                    keyword: [{"required": [name]} for name in "ab"],
                }
            case "not":
                return {**self.several_types(0), "not": self.schema(0)}
        properties = {"on": {"type": "boolean"}, "n": {"type": "integer"}}
        condition = {
            "if": {"properties": {"on": {"const": True}}},
            "then": {"properties": {"n": self.limits()}},
        }
        return {
            "type": "object",
            "properties": properties,
            "required": ["on"],
            **condition,
            "dependentRequired": {"on": ["n"]},
        }

    def reference(self, depth):
        name = f"d{len(self.definitions)}"
        reference = {"$ref": f"#/$defs/{name}"}
        self.definitions[name] = {}
        if self.maybe(0.3):
            properties = {"v": self.schema(0), "next": {"anyOf": [reference, {"type": "null"}]}}
            self.definitions[name] = {"type": "object", "properties": properties, "required": ["v", "next"]}
        else:
            self.definitions[name] = self.schema(depth - 1)
        return reference | self.some(0.3, minimum=1, maxLength=8)


def _multiple_of(validator, step, value, schema):
    if validator.is_type(value, "number") and Decimal(repr(value)) % Decimal(repr(step)):
        yield jsonschema.ValidationError(f"{value} is not a multiple of {step}")


Judge = jsonschema.validators.extend(jsonschema.Draft202012Validator, {"multipleOf": _multiple_of})


def fault(schema, text):
    """Why a reply breaks its schema, or None."""
    try:
        value = json.loads(text)
    except ValueError as error:
        return str(error)
    return next(
        (error.message for error in Judge(schema, format_checker=Judge.FORMAT_CHECKER).iter_errors(value)),
        None,
    )
