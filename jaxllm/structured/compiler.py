"""Compiles `StructuredOutputsParams` into constraints, and caches them up to a bounded size."""

import functools
import json
import math
import random
import threading
import weakref
from typing import Any, NamedTuple

from jaxllm.errors import VLLMValidationError
from jaxllm.sampling_params import StructuredOutputsParams
from jaxllm.structured import backends
from jaxllm.structured.backends.base import Backend, Start
from jaxllm.structured.constraint import Constraint, Grammar, MaskCache
from jaxllm.structured.grammar import recursion, terms
from jaxllm.structured.grammar.language import Language
from jaxllm.structured.grammar.terms import Term
from jaxllm.structured.readers import calls, gbnf, lark, regex
from jaxllm.structured.readers.json import notations, values
from jaxllm.structured.readers.tags import TagReader
from jaxllm.structured.refusal import Refusal
from jaxllm.structured.replies.reply_formats import CALL_FORMATS, JSON_GAP, Calls
from jaxllm.structured.vocabulary import Speller, Vocabulary, special_tokens_in

MAX_CHARACTERS = 2**20
# The cache's size is counted in memo entries, which take about 150 bytes each.
_CACHED_ENTRIES, _ENTRIES_OF_A_MATCHER = 1_000_000, 1000
_LEXEME_PARTS = 2**20
_UNSATISFIABLE = "It is unsatisfiable: no output can conform to it."
_PROSE = "prose"  # The kind of a reply whose answer, unless it calls tools, is free.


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
        spelled = CALL_FORMATS[format].spelled if format else ""
        self._markers = special_tokens_in(spelled, tokenizer)
        self._masks = MaskCache(vocab_size)
        self._alive: weakref.WeakValueDictionary[_Key, Constraint] = weakref.WeakValueDictionary()
        self._kept: dict[_Key, Constraint] = {}
        self._victims, self._lock = random.Random(0), threading.Lock()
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
        kind, value, space, closed = _PROSE, "", JSON_GAP, True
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
        """Returns the cached constraint, or compiles it. Several threads may do so at once."""
        if (constraint := self._alive.get(key)) is None:
            constraint = self._compile(key)
            with self._lock:
                self._make_room()
                self._kept[key] = constraint = self._alive.setdefault(key, constraint)
        return constraint

    def _make_room(self) -> None:
        """Evicts constraints if the cache is full.

        Eviction is random, because schemas that come in rotation would always miss if the oldest
        went first. Sizes are measured anew each time, because a constraint's memos grow as it is
        used.
        """
        sizes = {
            key: _ENTRIES_OF_A_MATCHER + len(key.source) + kept.entries()
            for key, kept in self._kept.items()
        }
        excess = sum(sizes.values()) - _CACHED_ENTRIES
        for victim in self._victims.sample(list(sizes), len(sizes)) if excess > 0 else ():
            if excess > 0:
                excess -= sizes[victim]
                del self._kept[victim]

    def _make_backend(self, name: str) -> Backend:
        return backends.load(name, self._vocabulary)

    def _make_speller(self, allowed: frozenset[int] | None, stops: frozenset[int]) -> Speller:
        tokens = range(self._vocab_size) if allowed is None else allowed
        return Speller(self._vocabulary, (token for token in tokens if token not in stops))

    def _compile(self, key: _Key) -> Constraint:
        language = Language()
        if key.calls:
            grammar = self._read_reply(key, key.calls, language)
            assert grammar.term
            _settle(grammar.term, language)
            # No other backend can exclude text.
            start = self._backend("llguidance").compile(grammar.term, language)
        elif key.kind == "grammar" and not gbnf.is_gbnf(key.source):
            grammar, start = Grammar.of(None), self._compile_lark(key)
        else:
            term = self._read(key, language)
            _settle(term, language)
            recursive = recursion.is_recursive(term)
            if key.kind in ("regex", "choice", "grammar") and not recursive:
                # llguidance writes a lexeme out, so one whose rules double would fill the memory.
                term = terms.lexeme(term) if terms.unfolded_size(term) <= _LEXEME_PARTS else term
            name = backends.choose(key.backend, key.kind, recursive=recursive)
            start = self._backend(name).compile(term, language)
            has_gbnf = key.kind in ("grammar", "structural_tag")
            is_opaque = has_gbnf and recursive and recursion.is_left_recursive(term, language)
            grammar = Grammar.of(None) if is_opaque else Grammar.of(term, key.kind)
        speller = self._speller(key.allowed, key.stops)
        return Constraint(grammar, language, start, self._vocabulary, speller, self._masks)

    def _compile_lark(self, key: _Key) -> Start:
        name = backends.choose(key.backend, "Lark grammar", recursive=True)
        if lark.terminals_size(source := lark.with_start(key.source)) > _LEXEME_PARTS:
            raise Refusal(f"A terminal has over {_LEXEME_PARTS} parts, written out. Use rules.")
        return self._backend(name).compile_lark(lark.with_token_ids(source, self._vocabulary.added))

    def _read_reply(self, key: _Key, allowed: Calls, language: Language) -> Grammar:
        """Translates a reply that may call tools."""
        format, answer = CALL_FORMATS[allowed.format], None
        style = values.Style(_whitespace(key.space), False, format.reserved, arguments=True)

        @functools.cache  # Tools often share their parameters.
        def arguments(source: str) -> Term:
            term = values.translate(
                json.loads(source), style, language, notations.WRITERS[format.notation]
            )
            _settle(term, language)
            return term

        if key.kind in ("grammar", "structural_tag"):
            raise Refusal(f"A {key.kind} cannot stand beside tool calls. Drop one.")
        if key.kind != _PROSE:
            answer = self._read(key, language)
            answer = answer if key.kind.startswith("json") else terms.lexeme(answer)
        grammar = calls.reply_grammar(allowed, arguments, answer)
        return grammar._replace(holds_json=key.kind.startswith("json"))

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
    from jaxllm.structured.readers.json import pydantic  # Pydantic is an optional dependency.

    try:
        return json.dumps(pydantic.schema_of(model))
    except RuntimeError as error:
        raise Refusal(f"Pydantic cannot describe {model.__name__}: {error}") from None


def _no_constant(name: str) -> None:
    raise Refusal(f"{name} is not JSON. Remove it.")
