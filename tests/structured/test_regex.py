"""A regex's term against Python's `re`."""

import itertools
import json
import random
import re

import pytest

from jaxllm.structured.grammar.language import Language
from jaxllm.structured.readers import regex
from jaxllm.structured.refusal import Refusal
from tests.structured.support import random_anchored_regex, writable

STRINGS = ["".join(s) for n in range(4) for s in itertools.product("abA1\né日", repeat=n)]


@pytest.mark.parametrize(
    ("read", "judge"), [(regex.full_match, re.fullmatch), (regex.search, re.search)]
)
def test_a_term_holds_exactly_what_python_matches_and_knows_its_shortest(read, judge):
    rng = random.Random(0)
    for _ in range(120):
        pattern, language = random_anchored_regex(rng), Language()
        term, matched = read(pattern), [s for s in STRINGS if judge(pattern, s)]
        assert [s for s in STRINGS if language.matches(term, s)] == matched, pattern
        if matched:
            shortest = language.shortest(term, "a")
            assert judge(pattern, shortest.decode()), pattern
            assert len(shortest) == language.length(term) <= min(len(s.encode()) for s in matched)


@pytest.mark.parametrize(
    "pattern",
    [
        r"\w",
        r"\D",
        r"\s",
        r"(?a)\w",
        "(?i)k",
        "(?i)[^s]",
        "(?ia)[k-s]",
        "[[:alpha:]]",
        "[a&&b]",
        ".",
        "(?x) a # b",
    ],
)
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_sets_of_characters_are_pythons(pattern):
    points = [
        *range(0x600),
        *range(0x2000, 0x2200),
        0xD7FF,
        0xE000,
        0xFFFF,
        0x10000,
        0x1D7CE,
        0x10FFFF,
    ]
    term, language = regex.full_match(pattern), Language()
    for text in (*map(chr, points), "a]"):
        assert language.matches(term, text) == bool(re.fullmatch(pattern, text)), ascii(text)


@pytest.mark.parametrize(
    "data", [b"\xc0\x80", b"\xe0\x80\x80", b"\xed\xa0\x80", b"\xf4\x90\x80\x80", b"\x80"]
)
def test_bytes_that_are_not_utf8_match_nothing(data):
    language = Language()
    assert not language.ends(language.after(regex.full_match("(?s).*"), data))


@pytest.mark.parametrize(
    ("pattern", "cause"),
    [
        (r"(a)\1", "back-reference"),
        ("(?<=a)b", "look-behind"),
        (r"a\b", "word boundary"),
        ("a*+a", "possessive"),
        ("(?>a*)a", "atomic"),
        ("((?!ab).)*", "inside a repeat"),
        ("a*^b", "text may precede"),
        ("(", "not valid"),
        (r"\q", "not valid"),
    ],
)
def test_what_cannot_be_enforced_is_named(pattern, cause):
    with pytest.raises(Refusal, match=cause):
        regex.full_match(pattern)


@pytest.mark.parametrize(
    ("pattern", "matching", "others"),
    [
        ("^.$", ["a", "é"], ["\r", "\n", "\u2028", "\u2029"]),
        (r"^\S$", ["a", "é"], ["\ufeff", "\xa0", "\x1c"]),
        (r"^[^\s]$", ["a"], ["\ufeff"]),
        (r"^[\s\S]$", ["a", "\ufeff", "\r"], [""]),
        (r"^(?=\d).$", ["1"], ["٣"]),
        (r"^(?!\s).$", ["a"], ["\ufeff"]),
        (r"^[\p{L} ]{2,3}$", ["é 日"], ["a1", "a"]),
        (r"^\P{L}\p{Script=Greek}[^\p{N}]$", ["1αa"], ["aαa", "1aa", "1α1"]),
        (r"^(?<y>a)[^]\u{41}$", ["a\nA", "a]A"], ["aA"]),
        (r"^[\u{4e00}-\u{9fff}]$", ["中"], ["-"]),
        (r"^[^][]+[0-9]$", ["abc1"], ["x]", "[["]),
        (r"^[^]a]\\p$", ["b\\p"], ["]\\p", "a\\p"]),
    ],
)
def test_a_schemas_pattern_is_what_javascript_and_python_both_read(pattern, matching, others):
    holds = writable({"type": "string", "pattern": pattern})
    assert [t for t in matching + others if holds(json.dumps(t, ensure_ascii=False))] == matching


@pytest.mark.parametrize(("pattern", "portable"), [("^a{,2}$", "^a{0,2}$"), (r"\Aa\Z", "^a$")])
def test_a_pattern_that_only_python_reads_warns(pattern, portable, caplog):
    assert writable({"pattern": pattern})('"a"') and repr(portable) in caplog.text


def test_unicode_properties_in_a_regex():
    language, term = Language(), regex.full_match(r"\p{Lu}\pL")
    assert language.matches(term, "Éß") and not language.matches(term, "éß")
    with pytest.raises(ValueError, match="no Unicode property"):
        regex.full_match(r"\p{Nope}")
