"""Engines with random weights and small tokenizers: they draw almost any token that is allowed."""

import json
import random

import pytest
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

from benchmarks.shapes import write_config
from jaxllm import LLM
from tests.support import assert_idle

try:
    import jsonschema  # noqa: F401
except ImportError:  # `pytest -m gpu` must still collect on a machine that has little but JAX.
    collect_ignore_glob = ["test_*.py"]

LOGITS = 1001  # Wider than either tokenizer, and no multiple of 32.


def _corpus():
    rng, words = (
        random.Random(0),
        ["a", "b", "ab", "name", "yes", "yesterday", "日本", "é", "-" * 8],
    )
    for _ in range(300):
        values = [rng.choice(words), rng.randrange(-20, 200), 1.5, True, False, None, [], {}]
        value = {rng.choice(words): rng.choice([*values, values[:2]]) for _ in range(3)}
        yield json.dumps(value, ensure_ascii=False, indent=rng.choice([None, 2]))
        yield json.dumps(value, separators=(",", ":"))
        yield " ".join(rng.choices(words, k=5))


def _byte_level():
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    options = {"special_tokens": ["<s>", "</s>"], "max_token_length": 8, "show_progress": False}
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=700, initial_alphabet=alphabet, **options)
    backend.train_from_iterator(_corpus(), trainer)
    return backend


def _sentence_piece():
    trained = Tokenizer(models.BPE())
    trained.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    first = ["<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    options = {"special_tokens": first, "max_token_length": 8, "show_progress": False}
    trained.train_from_iterator(_corpus(), trainers.BpeTrainer(vocab_size=700, **options))
    model = json.loads(trained.to_str())["model"]
    merges = list(map(tuple, model["merges"]))
    backend = Tokenizer(models.BPE(model["vocab"], merges, byte_fallback=True))
    backend.normalizer = trained.normalizer
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    return backend


@pytest.fixture(scope="session")
def babbler(tmp_path_factory):
    """Builds an engine, once for each set of options."""
    from transformers import PreTrainedTokenizerFast

    made = {}

    def build(style="byte-level", **options):
        key = style, repr(options)
        if key not in made:
            folder = tmp_path_factory.mktemp(style)
            backend = _byte_level() if style == "byte-level" else _sentence_piece()
            tokenizer = PreTrainedTokenizerFast(
                tokenizer_object=backend, bos_token="<s>", eos_token="</s>"
            )
            tokenizer.save_pretrained(folder)
            write_config("tiny", folder, vocab_size=LOGITS, bos_token_id=0, eos_token_id=1)
            sizes = {"max_num_seqs": 8, "max_num_batched_tokens": 8, "max_model_len": 512}
            made[key] = LLM(str(folder), dtype="float32", load_format="dummy", **sizes | options)
        return made[key]

    return build


@pytest.fixture
def llm(babbler):
    yield babbler()
    assert_idle(babbler())


@pytest.fixture(params=["byte-level", "sentence-piece"])
def either(request, babbler):
    yield babbler(request.param)
    assert_idle(babbler(request.param))
