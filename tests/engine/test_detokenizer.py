"""Incremental text, with a SentencePiece-style tokenizer and with a byte-level one."""

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, normalizers

from jaxllm import SamplingParams
from jaxllm.engine.text.detokenizer import Detokenizer, TokenTexts
from tests.support import GPT2

PIECES = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a"]
TEXTS = st.text(" ab\né日🙂\ufffd", max_size=12)


@pytest.fixture(scope="module")
def pieces():
    """Marks spaces with ▁, puts one before the text, and spells other characters in bytes."""
    from transformers import PreTrainedTokenizerFast

    vocabulary = {piece: index for index, piece in enumerate(PIECES)}
    backend = Tokenizer(models.BPE(vocabulary, [("▁", "a")], byte_fallback=True))
    backend.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")


@pytest.fixture(scope="module")
def byte_level():
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(GPT2)


def spelled(text):
    """The ids of `pieces` for text that follows other text."""
    ids = []
    for character in text.replace(" ", "▁"):
        known = character in PIECES
        ids += [PIECES.index(character)] if known else [3 + byte for byte in character.encode()]
    return ids


def steps(tokenizer, prompt, tokens, **options):
    detokenizer = Detokenizer(tokenizer, prompt, SamplingParams(**options))
    return [detokenizer.step(token) for token in tokens]


@given(prompt=TEXTS.filter(bool), text=TEXTS)
@example(prompt="日" * 6, text=" a")  # A fixed window would begin inside a character.
@example(prompt="日" * 6, text="日")
@example(prompt="a\ufffd", text=" a")
@example(prompt="\ufffd" * 12, text=" a")
def test_pieces_join_to_the_continuation(pieces, byte_level, prompt, text):
    text += "b"
    assert "".join(steps(pieces, pieces.encode(prompt), spelled(text))) == text
    assert "".join(steps(byte_level, byte_level.encode(prompt), byte_level.encode(text))) == text


@given(st.lists(st.lists(st.sampled_from([1, 3 + 0xE6, 3 + 0x97, 3 + 0xA5, 259, 260, 262]))))
def test_tokens_taken_together_give_the_text_of_tokens_taken_one_by_one(pieces, groups):
    detokenizer = Detokenizer(pieces, spelled("a"), SamplingParams())
    one_by_one = steps(pieces, spelled("a"), [token for group in groups for token in group])
    assert "".join(map(detokenizer.extend, groups)) == "".join(one_by_one)


def test_a_character_appears_with_its_last_byte_or_never(pieces):
    tokens = spelled("é日 🙂")[:-1]
    assert steps(pieces, spelled("a"), tokens) == ["", "é", "", "", "日", " ", "", "", ""]


@pytest.mark.parametrize("before", ["", "a", "日" * 7, "🙂" * 7])
@pytest.mark.parametrize("cut", [1, 2, 3])
def test_an_output_completes_a_character_that_the_prompt_began(pieces, before, cut):
    face = spelled("🙂")
    prompt, tokens = spelled(before) + face[:cut], face[cut:] + spelled(" a")
    assert "".join(steps(pieces, prompt, tokens)) == "🙂 a"


@pytest.mark.parametrize("before", ["b", "日"])
def test_an_invalid_byte_costs_one_replacement_character_and_no_space(pieces, before):
    tokens = [*spelled(before), 3 + 0xE6, PIECES.index("▁a"), *spelled(" 日")]
    assert "".join(steps(pieces, spelled("a"), tokens)) == before + "\ufffd a 日"


@pytest.mark.parametrize(
    ("prompt", "text"), [([1], "a"), (spelled("b"), " a"), (spelled("b") + [2] * 40, " a")]
)
def test_a_leading_space_survives_if_any_text_came_before(pieces, prompt, text):
    assert steps(pieces, prompt, [PIECES.index("▁a")]) == [text]


@pytest.mark.parametrize(("skip", "text"), [(True, "b b"), (False, "b</s><s> b")])
def test_special_tokens(pieces, skip, text):
    tokens = [*spelled("b"), 2, 1, *spelled(" b")]
    assert "".join(steps(pieces, spelled("a"), tokens, skip_special_tokens=skip)) == text


def test_an_id_that_only_the_model_knows_has_no_text(pieces):
    assert steps(pieces, spelled("a"), [5000, PIECES.index("▁a")]) == ["", " a"]


@given(text=st.text(" abé日🙂", max_size=12))
@example(text=" a" + "日" * 9)
def test_the_texts_of_single_tokens_join_to_the_whole(pieces, byte_level, text):
    for tokenizer, ids in (pieces, spelled(text)), (byte_level, byte_level.encode(text)):
        texts = TokenTexts(tokenizer)
        found = [texts.of_each([token], ids[:n][-16:].copy)[0] for n, token in enumerate(ids)]
        assert "".join(found) == text
