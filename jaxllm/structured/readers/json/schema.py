"""Checks a schema, resolves its references, and puts every draft into one form."""

import dataclasses
import logging
from collections.abc import Iterable
from typing import Any

import jsonschema
import referencing.exceptions
import referencing.jsonschema

from jaxllm.errors import shown
from jaxllm.structured.readers import dialects
from jaxllm.structured.refusal import Refusal

logger = logging.getLogger(__name__)

MAX_DEPTH = 128  # The deepest nesting of objects and arrays, which is 64 levels of `properties`.

NUMBERS = frozenset({"integer", "fraction"})  # A fraction is a number that is not an integer.
TYPES = NUMBERS | {"null", "boolean", "string", "array", "object"}

_DRAFTS: tuple[Any, ...] = (
    jsonschema.Draft202012Validator,
    jsonschema.Draft201909Validator,
    jsonschema.Draft7Validator,
    jsonschema.Draft6Validator,
    jsonschema.Draft4Validator,
)
_PLAIN = (
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    *("pattern", "format", "required", "uniqueItems"),
)
_COUNTS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
_REFUSED = ("unevaluatedProperties", "unevaluatedItems", "$dynamicRef", "$recursiveRef")
_KNOWN = frozenset(name for draft in _DRAFTS for name in draft.VALIDATORS)


@dataclasses.dataclass(eq=False, repr=False)
class Node:
    """Holds a schema in the keywords of draft 2020-12, with nodes for its subschemas.

    `$ref`, `const`, `if` and the dependencies are written with `allOf`, `anyOf`, `enum` and `not`.
    `type` is a set of `TYPES`, and `enum` holds no array or object. There are three new keywords:
    `notEnum` and `notPattern` for strings, and `also`, for what this draft's validators ignore.
    """

    path: str
    keywords: dict[str, Any]

    def get(self, keyword: str, default: Any = None) -> Any:
        return self.keywords.get(keyword, default)

    def new(self, **keywords: Any) -> "Node":
        """Returns a node with the same path and only these keywords."""
        return Node(self.path, keywords)


def refusal(keyword: str, path: str, problem: str) -> Refusal:
    return Refusal(f"The keyword {keyword!r} at {path:.500} {problem}")


def type_of(value: Any) -> str:
    if isinstance(value, float):
        return "integer" if value.is_integer() else "fraction"
    names = {bool: "boolean", int: "integer", str: "string", list: "array", dict: "object"}
    return names.get(type(value), "null")


def identity(value: Any) -> tuple[str, Any]:
    """Returns a key that compares scalars as JSON Schema does: 1 equals 1.0, but not true."""
    return type_of(value), value


def load(schema: Any) -> Node:
    """Converts a parsed JSON Schema into nodes. Remote references are never fetched."""
    level = [schema]
    for _ in range(MAX_DEPTH + 1):
        members = (
            v.values() if isinstance(v, dict) else v for v in level if type(v) in (dict, list)
        )
        level = [member for group in members for member in group]
    if level:
        raise Refusal(f"The schema is nested over {MAX_DEPTH} deep. Flatten it with $defs.")
    return _Loader(_draft_of(schema)).load(schema)


def _draft_of(schema: Any) -> Any:
    """Returns the validator of the draft that a schema names, or else the newest it is valid in."""
    if not isinstance(schema, dict | bool):
        raise Refusal(f"A schema is a JSON object, not {schema!r:.60}.")
    named = isinstance(schema, dict) and isinstance(schema.get("$schema"), str)
    unnamed: Any = None
    draft = jsonschema.validators.validator_for(schema, default=unnamed) if named else unnamed
    if draft and draft not in _DRAFTS:
        raise refusal("$schema", "#", "names draft 3. Use draft 4 or later.")
    errors = []
    for candidate in (draft,) if draft else _DRAFTS:
        try:
            candidate.check_schema(schema, format_checker=None)
        except jsonschema.SchemaError as error:
            errors.append(error)
            if {"minimum", "items", "exclusiveMinimum", "exclusiveMaximum", "$id"}.isdisjoint(
                error.absolute_path
            ):
                break  # An older draft could pass only by ignoring the keyword.
        else:
            return candidate
    path = "/".join(["#", *map(str, errors[0].absolute_path)])
    raise Refusal(f"The schema is not valid at {path}: {errors[0].message:.200}.")


class _Loader:
    """Converts a schema of one draft into nodes, with one node for each subschema."""

    def __init__(self, draft: Any) -> None:
        self._draft = draft
        self._dialect = referencing.jsonschema.specification_with(draft.META_SCHEMA["$schema"])
        self._nodes: dict[int, Node] = {}
        self._queue: list[tuple[Node, dict[str, Any], Any]] = []

    def load(self, schema: Any) -> Node:
        resolver = referencing.Registry().resolver_with_root(self._dialect.create_resource(schema))
        root = self._node(schema, "#", resolver)
        # Draft 4 reads the exclusive bounds as part of the plain ones, and so does not list them.
        active = {*self._draft.VALIDATORS, "exclusiveMinimum", "exclusiveMaximum"}
        for node, source, resolver in self._queue:
            only_ref = "$ref" in source and self._draft not in _DRAFTS[:2]
            ignored = (source.keys() & _KNOWN) - ({"$ref"} if only_ref else active)
            if "prefixItems" in ignored:
                raise refusal("prefixItems", node.path, "needs draft 2020-12. Change $schema.")
            self._fill(node, source, source.keys() - ignored, resolver)
            if ignored:
                node.keywords["also"] = node.new()
                self._fill(node.keywords["also"], source, ignored, resolver)
        return root

    def _node(self, source: Any, path: str, resolver: Any) -> Node:
        """Returns the node of a subschema. A new node is empty, and is queued to be filled."""
        if isinstance(source, bool):
            return Node(path, {} if source else {"type": frozenset()})
        if not isinstance(source, dict):
            raise Refusal(f"The schema is not valid at {path}: {source!r:.60} is no schema.")
        if id(source) not in self._nodes:
            self._nodes[id(source)] = Node(path, {})
            self._queue.append((self._nodes[id(source)], source, resolver))
        return self._nodes[id(source)]

    def _fill(self, node: Node, source: dict[str, Any], names: set[str], resolver: Any) -> None:
        """Translates the keywords `names` of `source` into the node."""

        def child(value: Any, *steps: Any) -> Node:
            inner = resolver
            if isinstance(value, dict):
                inner = resolver.in_subresource(self._dialect.create_resource(value))
            return self._node(value, "/".join([node.path, *map(str, steps)]), inner)

        out, parts = node.keywords, []
        for name, value in source.items():
            if name not in names:
                continue
            if name in _REFUSED and value not in (True, {}):
                raise refusal(name, node.path, "cannot be enforced. Write the schema without it.")
            if name in ("pattern", "patternProperties"):
                _warn_unless_portable([value] if name == "pattern" else value, node.path)
            if name in _PLAIN:
                out[name] = value
            elif name in _COUNTS:
                out[name] = int(value)
            elif name == "type":
                listed = {value} if isinstance(value, str) else set(value)
                out[name] = TYPES & listed | (NUMBERS if "number" in listed else set())
            elif name in ("enum", "const"):
                parts.append(_one_of_values(node, value if name == "enum" else [value]))
            elif name == "$ref":
                parts.append(self._target(value, node.path, resolver))
            elif name == "allOf":
                parts += [child(each, name, i) for i, each in enumerate(value)]
            elif name in ("anyOf", "oneOf", "prefixItems"):
                out[name] = [child(each, name, i) for i, each in enumerate(value)]
            elif name == "items" and isinstance(value, list):
                out["prefixItems"] = [child(each, name, i) for i, each in enumerate(value)]
                out["items"] = child(source.get("additionalItems", True), "additionalItems")
            elif name in ("items", "not", "additionalProperties", "propertyNames"):
                out[name] = child(value, name)
            elif name in ("properties", "patternProperties"):
                out[name] = {key: child(each, name, key) for key, each in value.items()}
            elif name == "contains":
                if "maxContains" in source:
                    raise refusal("maxContains", node.path, "cannot be enforced. Remove it.")
                counts = "minContains" in source and self._draft in _DRAFTS[:2]
                least = int(source.get("minContains", 1))
                out[name] = child(value, name), least if counts else max(least, 1)
            elif name == "if":
                test, then, otherwise = (
                    child(source.get(k, True), k) for k in (name, "then", "else")
                )
                failed = test.new(allOf=[test.new(**{"not": test}), otherwise])
                parts.append(node.new(anyOf=[test.new(allOf=[test, then]), failed]))
            elif name in ("dependencies", "dependentRequired", "dependentSchemas"):
                for key, needs in value.items():
                    met = (
                        node.new(required=needs) if type(needs) is list else child(needs, name, key)
                    )
                    absent = node.new(properties={key: node.new(type=frozenset())})
                    present = node.new(type=frozenset({"object"}), required=[key], allOf=[met])
                    parts.append(node.new(anyOf=[absent, present]))
        for side in ("Minimum", "Maximum"):
            name = "exclusive" + side  # In draft 4, this keyword is a boolean.
            if isinstance(out.get(name), bool) and out.pop(name) and side.lower() in out:
                out[name] = out.pop(side.lower())
        out["allOf"] = parts

    def _target(self, reference: str, path: str, resolver: Any) -> Node:
        try:
            found = resolver.lookup(reference)
        except referencing.exceptions.Unresolvable:
            problem = f"points to {reference!r}, which is not in this schema. Nothing is fetched"
            raise refusal("$ref", path, f"{problem}: put the target in $defs.") from None
        return self._node(found.contents, reference, found.resolver)


def _warn_unless_portable(patterns: Iterable[str], path: str) -> None:
    for pattern in patterns:
        if (portable := dialects.as_javascript(pattern)) != pattern:
            logger.warning(
                "The pattern %s at %s is read as Python reads it, and JavaScript's validators "
                "will reject the outputs. Both read %s.",
                *map(shown, (pattern, path, portable)),
            )


def _one_of_values(node: Node, values: list[Any]) -> Node:
    """Returns the node for an `enum`.

    Arrays and objects are described by their parts, so that other keywords combine with them.
    """
    options = [node.new(enum=[v for v in values if not isinstance(v, list | dict)])]
    for value in values:
        kind = frozenset({type_of(value)})
        if isinstance(value, list):
            items, size = [_one_of_values(node, [item]) for item in value], len(value)
            options.append(node.new(type=kind, prefixItems=items, minItems=size, maxItems=size))
        elif isinstance(value, dict):
            members = {key: _one_of_values(node, [item]) for key, item in value.items()}
            options.append(
                node.new(type=kind, properties=members, required=[*value], maxProperties=len(value))
            )
    return node.new(anyOf=options) if options[1:] else options[0]
