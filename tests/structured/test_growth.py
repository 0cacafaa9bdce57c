"""Work that must not multiply. It is counted, and `benchmarks.growth` times it."""

import contextlib
import itertools
import json
import random
import re

import pytest

from jaxllm.structured import compiler
from jaxllm.structured.grammar import terms
from jaxllm.structured.grammar.language import Language
from jaxllm.structured.readers import regex
from jaxllm.structured.readers.json import logic
from tests.structured.support import constrained, is_valid, samples, writable


def test_many_look_aheads_take_one_short_search():
    pattern = "".join(f"(?=.*{letter})" for letter in "abcdefghijklmnopqrst") + ".*"
    language = Language()
    language.settle(term := regex.full_match(pattern))
    assert re.fullmatch(pattern, language.shortest(term, "a").decode())
    assert language._steps < 100_000


def test_look_aheads_are_not_searched_again_for_each_token(llm, monkeypatch):
    pattern, searches, search = r"(?=.*cat)(?=.*dog)(?=.*\d).{20,900}", [], Language._best_first
    monkeypatch.setattr(Language, "_best_first", lambda *args: searches.append(1) or search(*args))
    stream = llm.stream([0], constrained(400, 0, {"ignore_eos": True}, regex=pattern))
    with contextlib.closing(stream):
        assert len(list(itertools.islice(stream, 30))) == 30
        before = len(searches)
        assert len(list(itertools.islice(stream, 100))) == 100 and len(searches) - before < 40


def test_nested_counts_keep_their_states_small_and_their_meaning():
    language, rng = Language(), random.Random(0)
    state = language.after(regex.full_match("([a-z]{1,30} ?){1,200}"), b"some words" * 20)
    assert len(terms.walk(state)) < 40
    texts = ["".join(t) for n in range(9) for t in itertools.product("ab", repeat=n)]
    for _ in range(40):
        a, b, c = (f"{{{(n := rng.randint(0, 2))},{n + rng.randint(0, 2)}}}" for _ in range(3))
        pattern = rng.choice([f"(a{a}b?){b}a{c}", f"((a|b){a}){b}b{c}", f"(a{a}|[ab]{c}){b}"])
        term = regex.full_match(pattern)
        for text in texts:
            assert language.matches(term, text) == bool(re.fullmatch(pattern, text)), pattern


def test_counts_that_the_backend_is_not_told_of_are_enforced(llm):
    pattern = "([a-z]{1,6} ?){1,5}"
    outputs = samples(llm, constrained(99, 0, {"n": 8, "ignore_eos": True}, regex=pattern))
    assert all(re.fullmatch(pattern, s.text) and s.finish_reason == "stop" for s in outputs)
    unguided = 'root ::= x "!" | ([a-z]{1,8} [ ]?){1,6}\nx ::= root "?"'
    params = constrained(grammar=unguided)
    constraint = llm._core.input_processor.generation.factory(
        params, None, {}
    ).options.rules.constraint
    assert constraint.accepts("ab " * 6) and not constraint.accepts("ab " * 7)


@pytest.mark.parametrize("tagged", [False, True])
def test_a_one_of_compares_only_branches_that_share_a_constant(monkeypatch, tagged):
    def branch(n):
        return {"type": "object", "properties": {"k": {"const": n}}, "required": ["k"]}

    calls, disjoint = [], logic._disjoint
    monkeypatch.setattr(logic, "_disjoint", lambda *args: calls.append(1) or disjoint(*args))
    schema = {"oneOf": [branch(n) if tagged else {"const": n} for n in (*range(200), 7, 8.0)]}
    holds = writable(schema)
    for value in ({"k": n} if tagged else n for n in (0, 7, 8, 199, 200)):
        assert holds(json.dumps(value)) == is_valid(schema, value)
    assert len(calls) < 2000


def test_the_cache_is_bounded_by_size_and_spares_what_is_in_use(llm, monkeypatch):
    made, compile_ = [], compiler.Compiler._compile
    monkeypatch.setattr(compiler.Compiler, "_compile", lambda *a: made.append(1) or compile_(*a))

    def compiled(n):
        params = constrained(choice=[f"cached {n}"])
        return llm._core.input_processor.generation.factory(
            params, None, {}
        ).options.rules.constraint

    # Earlier tests share this engine, and may have filled its cache.
    compiled("first")
    kept = llm._core.input_processor.generation.rules_builder._compilers[None]._kept
    kept.clear()
    made.clear()
    for n in [*range(70)] * 2:
        compiled(n)
    assert len(made) == 70
    monkeypatch.setattr(compiler, "_CACHED_ENTRIES", 10 * compiler._ENTRIES_OF_A_MATCHER)
    in_use = compiled(0)
    for n in range(70, 140):
        compiled(n)
    assert len(kept) <= 11
    assert compiled(0) is in_use


@pytest.mark.parametrize("leaf", ['"a"', '"a"?'])
def test_rules_that_double_are_not_written_out(llm, leaf):
    rules = "".join(f"r{n} ::= r{n + 1} r{n + 1}\n" for n in range(40))
    [sample] = samples(llm, constrained(4, grammar=f"root ::= r0\n{rules}r40 ::= {leaf}"))
    assert set(sample.text) <= {"a"}
    lark = "".join(f"T{n}: T{n + 1} T{n + 1}\n" for n in range(40))
    with pytest.raises(ValueError, match="A terminal has over"):
        samples(llm, constrained(4, grammar=f"start: T0\n{lark}T40: {leaf}"))


def test_a_grammar_past_llguidances_table_is_refused_plainly(llm):
    names = [f"a{n}" for n in range(35_000)]
    rules = "\n".join(f"{name}: A B" for name in names)
    grammar = f'start: {" | ".join(f"({name} A)+" for name in names)}\n{rules}\nA: "a"\nB: "b"'
    with pytest.raises(ValueError, match="over 65,000 symbols"):
        samples(llm, constrained(4, grammar=grammar))
