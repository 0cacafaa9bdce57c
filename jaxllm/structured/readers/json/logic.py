"""Multiplies out `allOf`, `anyOf`, `oneOf` and `not`, into alternatives that have none of them."""

import collections
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from jaxllm.errors import shown
from jaxllm.structured.readers.json.schema import NUMBERS, TYPES, Node, identity, refusal, type_of
from jaxllm.structured.refusal import Refusal

MAX_STEPS = 100_000
_PAIRS_A_STEP = 4
# A oneOf branch excludes up to this many others exactly. More have too many ways to fail.
_EXACT_RIVALS = 2

# Maps a bound to the types it applies to, the bound that negates it, and an offset for its value.
_OPPOSITES = {
    "minimum": (NUMBERS, "exclusiveMaximum", 0),
    "maximum": (NUMBERS, "exclusiveMinimum", 0),
    "exclusiveMinimum": (NUMBERS, "maximum", 0),
    "exclusiveMaximum": (NUMBERS, "minimum", 0),
    **{
        f"{side}{size}": (frozenset({kind}), f"{other}{size}", shift)
        for kind, size in (("string", "Length"), ("array", "Items"), ("object", "Properties"))
        for side, other, shift in (("min", "max", -1), ("max", "min", 1))
    },
}
_STRING, _ARRAY, _OBJECT = (frozenset({kind}) for kind in ("string", "array", "object"))


class Case(NamedTuple):
    """Stands for the values of these types that satisfy the plain keywords of all these nodes."""

    types: frozenset[str]
    nodes: tuple[Node, ...]

    def each(self, keyword: str) -> list[Any]:
        """Returns the keyword's value in each node that has it."""
        return [node.keywords[keyword] for node in self.nodes if keyword in node.keywords]

    def path_of(self, keyword: str) -> str:
        return next(node.path for node in self.nodes if keyword in node.keywords)

    def bounds(self, size: str) -> tuple[int, int | None]:
        """Returns the tightest minimum and maximum of "Length", "Items" or "Properties"."""
        return max(self.each("min" + size), default=0), min(self.each("max" + size), default=None)


class Logic:
    """Expands a schema's logical keywords into cases.

    Where it cannot be exact, it allows less than the schema does, and never more.
    """

    def __init__(self) -> None:
        self.narrowed: dict[str, None] = {}  # The places that allow less, as an ordered set.
        # Each branch that a negation restricts: (keyword, path, as written, as restricted).
        self.branches: list[tuple[str, str, Node, Node]] = []
        self.negated_in_part = False
        self._negations: dict[tuple[Node, tuple[str, ...]], Node] = {}
        self._parts: dict[Node, list[Node]] = {}
        self._steps = 0

    def narrow(self, keyword: str, path: str, how: str) -> None:
        """Records, for a warning, that a keyword is enforced more strictly than written."""
        self.narrowed[f"{keyword} at {shown(path)}: {how}"] = None

    def spend(self, steps: int = 1) -> None:
        """Counts steps of work, and refuses the schema once they pass `MAX_STEPS`."""
        self._steps += steps
        if self._steps > MAX_STEPS:
            raise Refusal(
                f"The schema multiplies out to over {MAX_STEPS} parts. Give each branch of its "
                "oneOf a required const property, or use fewer anyOf, not and if."
            )

    def cases(self, nodes: Iterable[Node]) -> Iterator[Case]:
        """Yields cases whose union is the values that satisfy all the nodes."""
        stack: list[tuple[Case, list[tuple[Node, tuple[Node, ...]]]]]
        stack = [(Case(TYPES, ()), [(node, ()) for node in nodes])]
        while stack:
            self.spend()
            case, pending = stack.pop()
            if not pending:
                yield case
                continue
            (node, parents), *pending = pending
            if node in parents:
                raise refusal("$ref", node.path, "leads back to itself. Remove the cycle.")
            if node in case.nodes:
                stack.append((case, pending))
            elif types := case.types & _own_types(node):
                case, parents = Case(types, (*case.nodes, node)), (*parents, node)
                if "anyOf" in node.keywords and types == _OBJECT:
                    self.spend(len(case.nodes) // 8)
                    if _disjoint(list(case.nodes)):  # Prune the case before it branches further.
                        continue
                pending[:0] = [(part, parents) for part in self._parts_of(node)]
                options = [[(option, parents)] for option in node.get("anyOf", ())]
                for option in reversed(options if "anyOf" in node.keywords else [[]]):
                    stack.append((case, option + pending))

    def _parts_of(self, node: Node) -> list[Node]:
        """Returns the further nodes that a node's `allOf`, `also`, `not` and `oneOf` impose."""
        if node not in self._parts:
            parts = self._parts[node] = [*node.get("allOf", ())]
            if also := node.get("also"):
                parts.append(also)
            if negated := node.get("not"):
                parts.append(self._negation(negated))
                self.branches.append(("not", node.path, node.new(), parts[-1]))
            if options := node.get("oneOf"):
                branches = zip(options, self._rivals(node, options), strict=True)
                parts.append(node.new(anyOf=[self._alone(node, *branch) for branch in branches]))
        return self._parts[node]

    def _rivals(self, node: Node, options: list[Node]) -> Iterator[list[Node]]:
        """Yields, for each branch of a `oneOf`, the others that a value could satisfy too.

        Branches with constants, or with a constant property, are found by value and not by pairs.
        """
        context = node.new(type=_own_types(node), required=node.get("required", []))
        marks = [_marks([context, option]) for option in options]
        spread = collections.Counter(
            name for name, _ in {(n, v) for its in marks for n in its for v in its[n]}
        )
        tag = max(spread, key=lambda name: (spread[name], repr(name)), default=None)
        untagged = [index for index, its in enumerate(marks) if tag not in its]
        holders = collections.defaultdict(list)
        for index, its in enumerate(marks):
            for value in its.get(tag, ()):
                holders[value].append(index)
        for index, (option, its) in enumerate(zip(options, marks, strict=True)):
            others: Iterable[int] = range(len(options))
            if tag in its:
                others = sorted({*untagged, *(n for value in its[tag] for n in holders[value])})
            candidates = [options[other] for other in others if other != index]
            self.spend(len(candidates) // _PAIRS_A_STEP)
            yield [other for other in candidates if not _disjoint([context, option, other])]

    def _alone(self, node: Node, option: Node, rivals: list[Node]) -> Node:
        """Returns a node for the values that satisfy one branch of a `oneOf` and no other."""
        if not rivals:
            return option
        parts = _conjuncts([node, option])
        names = tuple(name for part in parts for name in part.get("properties", ()))
        own = {*names, *(name for part in parts for name in part.get("required", ()))}
        many = len(rivals) > _EXACT_RIVALS and _types_of(parts) == _OBJECT
        exclusions = []
        for rival in rivals:
            needs = (name for part in _conjuncts([rival]) for name in part.get("required", ()))
            if many and (name := next((name for name in needs if name not in own), None)):
                self.negated_in_part = True
                self.narrow("oneOf", node.path, "a branch gets no extra key that marks another")
                exclusions.append(rival.new(properties={name: rival.new(type=frozenset())}))
            else:
                exclusions.append(self._negation(rival, names))
        alone = option.new(allOf=[option, *exclusions])
        self.branches.append(("oneOf", node.path, option, alone))
        return alone

    def _negation(self, node: Node, names: tuple[str, ...] = ()) -> Node:
        """Returns a node for values that fail `node`.

        `names` are properties whose presence may be what breaks `additionalProperties`.
        """
        if (node, names) not in self._negations:
            self.spend()
            negation = self._negations[node, names] = node.new()
            negation.keywords["anyOf"] = [
                option
                for keyword, value in node.keywords.items()
                for option in self._violations(node, keyword, value, names)
            ]
        return self._negations[node, names]

    def _violations(
        self, node: Node, keyword: str, value: Any, names: tuple[str, ...]
    ) -> list[Node]:
        """Returns a node for each way in which a value can fail one keyword."""

        def wrong(name: str, schema: Node) -> Node:
            return node.new(
                type=_OBJECT, required=[name], properties={name: self._negation(schema)}
            )

        if keyword in _OPPOSITES:
            types, opposite, shift = _OPPOSITES[keyword]
            return [node.new(type=types, **{opposite: value + shift})]
        match keyword:
            case "format" | "also":
                return []
            case "type":
                return [node.new(type=TYPES - value)]
            case "enum":
                return _other_values(node, value)
            case "pattern":
                return [node.new(type=_STRING, notPattern=value)]
            case "not":
                return [value]
            case "allOf":
                return [self._negation(part, names) for part in value]
            case "anyOf":
                return [node.new(allOf=[self._negation(option, names) for option in value])]
            case "required":
                never = node.new(type=frozenset())
                return [node.new(type=_OBJECT, properties={name: never}) for name in value]
            case "properties":
                return [wrong(name, schema) for name, schema in value.items()]
            case "prefixItems":
                return [self._wrong_item(node, index, item) for index, item in enumerate(value)]
        self.negated_in_part = True
        self.narrow(keyword, node.path, "only some of the values that fail it are made")
        match keyword:
            case "oneOf":
                return self._violations(node, "anyOf", value, names)
            case "items":
                return [self._wrong_item(node, len(node.get("prefixItems", ())), value)]
            case "additionalProperties" if not node.get("patternProperties"):
                return [wrong(n, value) for n in names if n not in node.get("properties", ())]
        return []

    def _wrong_item(self, node: Node, index: int, schema: Node) -> Node:
        items = [*[node.new()] * index, self._negation(schema)]
        return node.new(type=_ARRAY, prefixItems=items, minItems=index + 1)


def _own_types(node: Node) -> frozenset[str]:
    types: frozenset[str] = node.get("type", TYPES)
    return types.intersection(map(type_of, node.get("enum"))) if "enum" in node.keywords else types


def _other_values(node: Node, values: list[Any]) -> list[Node]:
    """Returns nodes that together cover every value that is not among these scalars."""
    taken = set(map(identity, values))
    options = [
        node.new(type=_ARRAY | _OBJECT),
        node.new(enum=[value for value in (None, True, False) if identity(value) not in taken]),
        node.new(type=_STRING, notEnum=[value for kind, value in taken if kind == "string"]),
    ]
    options[-1].keywords["notEnum"].sort()
    edges = [None, *sorted(value for kind, value in taken if kind in NUMBERS), None]
    for low, high in zip(edges, edges[1:], strict=False):  # noqa: RUF007
        gap = {"exclusiveMinimum": low, "exclusiveMaximum": high}
        options.append(node.new(type=NUMBERS, **{k: v for k, v in gap.items() if v is not None}))
    return options


def _types_of(nodes: list[Node]) -> frozenset[str]:
    return TYPES.intersection(*map(_own_types, nodes))


def _conjuncts(nodes: list[Node]) -> list[Node]:
    """Returns the nodes, and all that they reach through `allOf`."""
    found, seen = list(nodes), set(nodes)
    for node in found:
        found += [part for part in node.get("allOf", ()) if part not in seen]
        seen.update(node.get("allOf", ()))
    return found


def _listed(nodes: list[Node]) -> set[Any] | None:
    """Returns the values that all the enums among these conjuncts hold, if there is any enum."""
    listed = [set(map(identity, node.get("enum"))) for node in nodes if "enum" in node.keywords]
    return set.intersection(*listed) if listed else None


def _marks(nodes: list[Node]) -> dict[str | None, set[Any]]:
    """Returns the constants of each required property, and under None those of the whole value."""
    nodes = _conjuncts(nodes)
    marks: dict[str | None, set[Any] | None] = {None: _listed(nodes)}
    if _types_of(nodes) == _OBJECT:
        for name in {name for node in nodes for name in node.get("required", ())}:
            schemas = (node.get("properties", {}).get(name) for node in nodes)
            marks[name] = _listed(_conjuncts([schema for schema in schemas if schema]))
    return {name: values for name, values in marks.items() if values is not None}


def _disjoint(nodes: list[Node], depth: int = 3) -> bool:
    """Returns True only if no value satisfies all the nodes, by type, value or a property."""
    nodes = _conjuncts(nodes)
    types = _types_of(nodes)
    if not types or _listed(nodes) == set():
        return True
    if types != _OBJECT or not depth:
        return False
    for name in {name for node in nodes for name in node.get("required", ())}:
        schemas = [
            node.get("properties", {}).get(name)
            or (None if node.get("patternProperties") else node.get("additionalProperties"))
            for node in nodes
        ]
        if _disjoint([schema for schema in schemas if schema], depth - 1):
            return True
    return False
