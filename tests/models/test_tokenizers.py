"""Tokenizers whose files transformers would misread."""

import json

import pytest
from tokenizers import Regex, Tokenizer, models, pre_tokenizers

from benchmarks.shapes import write_config
from jaxllm import EngineArgs
from jaxllm.engine.text.tokenizer import load_tokenizer

GPT_4 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


@pytest.mark.parametrize("is_tekken", [True, False])
def test_only_mistrals_own_tokenizer_gets_its_pattern_mended(tmp_path, is_tekken):
    from transformers import AutoTokenizer

    # transformers looks only at large vocabularies.
    written = Tokenizer(models.WordLevel({str(n): n for n in range(100_001)}, "0"))
    steps = pre_tokenizers.Split(Regex(GPT_4), "isolated"), pre_tokenizers.ByteLevel(False, False)
    written.pre_tokenizer = pre_tokenizers.Sequence(list(steps))
    written.add_special_tokens(["<SPECIAL_999>" if is_tekken else "<|eot_id|>"])
    written.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text(
        '{"tokenizer_class": "PreTrainedTokenizerFast"}'
    )
    family = {"architectures": ["MistralForCausalLM"], "model_type": "mistral"}
    args = EngineArgs(write_config("tiny", tmp_path, transformers_version="4.50.0", **family))
    ours = load_tokenizer(args, args.create_model_config())
    theirs = AutoTokenizer.from_pretrained(tmp_path, fix_mistral_regex=is_tekken)
    found, expected = (
        json.loads(each.backend_tokenizer.pre_tokenizer.__getstate__()) for each in (ours, theirs)
    )
    assert (
        found == expected and (GPT_4 in found["pretokenizers"][0]["pattern"].values()) != is_tekken
    )
