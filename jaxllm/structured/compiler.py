"""Compiles `StructuredOutputsParams` into constraints, and caches them up to a bounded size."""

import functools
import json
import math
import random
import weakref
from typing import Any, NamedTuple

from jaxllm.errors import VLLMValidationError
from jaxllm.sampling_params import StructuredOutputsParams
from jaxllm.structured import backends, calls, gbnf, lark, recursion, regex, terms
from jaxllm.structured.backends.base import Backend
from jaxllm.structured.constraint import Constraint, MaskCache
from jaxllm.structured.json import notations, values
from jaxllm.structured.language import Language
from jaxllm.structured.refusal import Refusal
from jaxllm.structured.reply_formats import CALL_FORMATS, Calls
from jaxllm.structured.tags import TagReader
from jaxllm.structured.terms import Term
from jaxllm.structured.vocabulary import Speller, Vocabulary, special_tokens_in

MAX_CHARACTERS = 2**20
# The cache's size is counted in memo entries, which take about 150 bytes each.
_CACHED_ENTRIES, _ENTRIES_OF_A_MATCHER = 1_000_000, 1000
_UNSATISFIABLE = "It is unsatisfiable: no output can conform to it."
_PROSE = "prose"  # The kind of a reply whose answer, unless it calls tools, is free.
_BOUNDED_SPACE = r"( |\r?\n[ \t]{0,32})?"


class _Key(NamedTuple):
    """Holds everything that a compiled constraint depends on."""

    kind: str
    source: str
    space: str
    extra_properties: bool
    backend: str
    allowed: frozenset[int] | None
    stops: frozenset[int]
    calls: Calls | None


class Compiler:
    """Compiles and caches the constraints of one engine."""

    def __init__(
        self, tokenizer: Any, vocab_size: int, eos: int, format: str | None = None
    ) -> None:
        """Its constraints may write the special tokens of a `format` of tool calls."""
        self._tokenizer, self._vocab_size, self._eos = tokenizer, vocab_size, eos
        spelled = calls.spelled_in(CALL_FORMATS[format]) if format else ""
        self._markers = special_tokens_in(spelled, tokenizer)
        self._masks = MaskCache(vocab_size)
        self._alive: weakref.WeakValueDictionary[_Key, Constraint] = weakref.WeakValueDictionary()
        self._kept: dict[_Key, Constraint] = {}
        self._victims = random.Random(0)
        self._speller = functools.lru_cache(4)(self._make_speller)
        self._backend = functools.cache(self._make_backend)
        self._schema_of = functools.lru_cache(1024)(_schema_of)

    @functools.cached_property
    def _vocabulary(self) -> Vocabulary:
        return Vocabulary(self._tokenizer, self._vocab_size, self._eos, self._markers)

    def compile(
        self,
        params: StructuredOutputsParams | None,
        backend: str,
        allowed: frozenset[int] | None,
        stops: frozenset[int],
        calls: Calls | None = None,
    ) -> Constraint:
        """Returns the constraint for `params`, or raises `VLLMValidationError`.

        The output's text may use only tokens that are in `allowed` (None for all) and not in
        `stops`. With `calls` it is a reply that may call tools, and `params` hold any other answer.
        """
        kind, value, space, closed = _PROSE, "", _BOUNDED_SPACE, True
        if params:
            value = getattr(params, kind := params.kind())
            space = space if params.whitespace_pattern is None else params.whitespace_pattern
            space = "" if params.disable_any_whitespace else space
            # A Pydantic model or a tool has no use for keys that it does not list.
            closed = (
                params.disable_additional_properties or kind == "structural_tag" or _is_model(value)
            )
        try:
            if calls and len(calls.tools) > MAX_CHARACTERS:
                raise Refusal(f"They have over {MAX_CHARACTERS} characters. Offer fewer.")
            source = self._as_text(kind, value)
            key = _Key(kind, source, space, not closed, backend, allowed, stops, calls)
            return self._compiled(key)
        except Refusal as error:
            problem = str(error)
        except RecursionError:
            problem = "It is nested too deeply. Flatten it."
        except (ValueError, TypeError, AttributeError, ArithmeticError) as error:
            problem = f"It is malformed ({error})."
        if calls:
            message = f"The tools{' or structured_outputs' * bool(params)} are refused. {problem}"
            raise VLLMValidationError(message, parameter="tools")
        message = f"structured_outputs.{kind} is refused. {problem}"
        raise VLLMValidationError(message, parameter="structured_outputs", value=params)

    def _as_text(self, kind: str, value: Any) -> str:
        """Returns the constraint's source as a string, which can be part of a cache key."""
        if kind == "json_object":
            return '{"type": "object"}'
        if _is_model(value):
            return self._schema_of(value if isinstance(value, type) else type(value))
        source = value if isinstance(value, str) else json.dumps(value, allow_nan=False)
        if len(source) > MAX_CHARACTERS:
            raise Refusal(f"It has over {MAX_CHARACTERS} characters. Shorten it.")
        return source

    def _compiled(self, key: _Key) -> Constraint:
        """Returns the cached constraint, or compiles it and evicts others if the cache is full.

        Eviction is random, because schemas that come in rotation would always miss if the oldest
        went first. Sizes are measured anew each time, because a constraint's memos grow as it is
        used.
        """
        if (constraint := self._alive.get(key)) is None:
            constraint = self._alive[key] = self._compile(key)
            sizes = {
                other: _ENTRIES_OF_A_MATCHER + len(other.source) + kept.entries()
                for other, kept in self._kept.items()
            }
            excess = sum(sizes.values()) - _CACHED_ENTRIES
            for victim in self._victims.sample(list(sizes), len(sizes)) if excess > 0 else ():
                if excess > 0:
                    excess -= sizes[victim]
                    del self._kept[victim]
            self._kept[key] = constraint
        return constraint

    def _make_backend(self, name: str) -> Backend:
        return backends.load(name, self._vocabulary)

    def _make_speller(self, allowed: frozenset[int] | None, stops: frozenset[int]) -> Speller:
        tokens = range(self._vocab_size) if allowed is None else allowed
        return Speller(self._vocabulary, (token for token in tokens if token not in stops))

    def _compile(self, key: _Key) -> Constraint:
        language, term = Language(), None
        if key.calls:
            _settle(term := self._read_reply(key, key.calls, language), language)
            start = self._backend("llguidance").compile(
                term, language
            )  # No other can exclude text.
        elif key.kind == "grammar" and not gbnf.is_gbnf(key.source):
            name = backends.choose(key.backend, "Lark grammar", recursive=True)
            grammar = lark.with_start(key.source)
            start = self._backend(name).compile_lark(
                lark.with_token_ids(grammar, self._vocabulary.added)
            )
            if lark.never_ends(grammar):
                raise Refusal(_UNSATISFIABLE)
        else:
            term = self._read(key, language)
            _settle(term, language)
            recursive = recursion.is_recursive(term)
            if key.kind in ("regex", "choice", "grammar") and not recursive:
                term = terms.lexeme(term)
            name = backends.choose(key.backend, key.kind, recursive=recursive)
            start = self._backend(name).compile(term, language)
            has_gbnf = key.kind in ("grammar", "structural_tag")
            if has_gbnf and recursive and recursion.is_left_recursive(term, language):
                term = None
        speller = self._speller(key.allowed, key.stops)
        has_prose = key.kind == _PROSE and not (key.calls and key.calls.required)
        return Constraint(term, language, start, self._vocabulary, speller, self._masks, has_prose)

    def _read_reply(self, key: _Key, allowed: Calls, language: Language) -> Term:
        """Translates a reply that may call tools into a term."""
        format, answer = CALL_FORMATS[allowed.format], None
        style = values.Style(_whitespace(key.space), False, format.reserved, arguments=True)

        def arguments(schema: Any) -> Term:
            term = values.translate(schema, style, language, notations.WRITERS[format.notation])
            _settle(term, language)
            return term

        if key.kind in ("grammar", "structural_tag"):
            raise Refusal(f"A {key.kind} cannot stand beside tool calls. Drop one.")
        if key.kind != _PROSE:
            answer = self._read(key, language)
            answer = answer if key.kind.startswith("json") else terms.lexeme(answer)
        return calls.reply_term(allowed, arguments, answer)

    def _read(self, key: _Key, language: Language) -> Term:
        """Translates the source of any constraint but a Lark grammar into a term."""

        def from_schema(schema: Any) -> Term:
            style = values.Style(_whitespace(key.space), key.extra_properties)
            return values.translate(schema, style, language)

        match key.kind:
            case "regex":
                return regex.full_match(key.source)
            case "grammar":
                return gbnf.read(key.source)
            case "choice":
                return terms.alt(*map(terms.text, json.loads(key.source)))
        source = json.loads(key.source, parse_constant=_no_constant)
        if key.kind == "structural_tag":
            return TagReader(from_schema, set(self._vocabulary.special.values())).read(source)
        return from_schema(source)


def check_schema(schema: Any) -> None:
    """Raises the `Refusal` that compiling a schema would raise, without needing a tokenizer."""
    language = Language()
    _settle(values.translate(schema, values.Style(terms.BLANK), language), language)


def _settle(term: Term, language: Language) -> None:
    """Measures the term's rules, and raises `Refusal` if no string matches the term."""
    language.settle(term)
    if language.length(term) == math.inf:
        raise Refusal(_UNSATISFIABLE)


@functools.lru_cache(maxsize=8)
def _whitespace(pattern: str) -> Term:
    """Translates `whitespace_pattern`, and refuses it if it can match anything but whitespace."""
    space = regex.full_match(pattern)
    if Language().length(terms.meet((space,), (regex.full_match(r"[ \t\r\n]*"),))) < math.inf:
        raise Refusal("whitespace_pattern may match only spaces, tabs and line breaks.")
    return space


def _is_model(value: Any) -> bool:
    """Returns whether the value is meant as a Pydantic model: any class, or a model's instance."""
    return isinstance(value, type) or hasattr(value, "model_json_schema")


def _schema_of(model: Any) -> str:
    if not hasattr(model, "model_json_schema"):
        raise Refusal(f"{model.__name__} is no Pydantic model. Pass one, or a schema.")
    from jaxllm.structured.json import pydantic  # Pydantic is an optional dependency.

    try:
        return json.dumps(pydantic.schema_of(model))
    except RuntimeError as error:
        raise Refusal(f"Pydantic cannot describe {model.__name__}: {error}") from None


def _no_constant(name: str) -> None:
    raise Refusal(f"{name} is not JSON. Remove it.")
