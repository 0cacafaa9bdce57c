"""Constraints that wait for `</think>`, and grammars that name it."""

import re
import shutil

import pytest

from jaxllm import LLM
from tests.structured.support import constrained, samples

EOS = 1


@pytest.fixture(scope="module")
def thinker(babbler, tmp_path_factory):
    from transformers import AutoTokenizer

    folder = tmp_path_factory.mktemp("thinker")
    shutil.copytree(babbler().model_config.model, folder, dirs_exist_ok=True)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.save_pretrained(folder)
    sizes = {"max_num_seqs": 8, "max_num_batched_tokens": 8, "max_model_len": 512}
    llm = LLM(folder, dtype="float32", load_format="dummy", reasoning_parser="qwen3", **sizes)
    return llm, *tokenizer.convert_tokens_to_ids(["<think>", "</think>"])


@pytest.mark.parametrize("constraint", [{"regex": "[0-9]{3}"}, {"grammar": "start: /[0-9]{3}/"}])
def test_text_is_free_until_the_thinking_ends(thinker, constraint):
    llm, start, end = thinker
    options = {"n": 8, "logit_bias": {end: 5, EOS: -100}}
    for prompt in [0], [0, start], [0, start, end, 5, EOS, 5]:
        free = samples(llm, constrained(200, 0, options, regex="x"), prompt)
        outputs = samples(llm, constrained(200, 0, options, **constraint), prompt)
        thoughts = [output.token_ids[: output.token_ids.index(end)] for output in outputs]
        assert thoughts == [other.token_ids[: other.token_ids.index(end)] for other in free]
        assert any(re.search("[a-z]", llm.get_tokenizer().decode(each)) for each in thoughts)
        for output in outputs:
            assert re.fullmatch("[0-9]{3}", output.text.split("</think>", 1)[1])
            assert (output.finish_reason, output.force_closed) == ("stop", False)
    for output in samples(llm, constrained(200, 0, options, **constraint), [0, start, end, 5]):
        assert re.fullmatch("[0-9]{3}", output.text)


def test_thinking_is_cut_in_time_and_cannot_end_without_an_answer(thinker):
    llm, _, end = thinker
    choice = ["no", "contradiction"]
    [endless] = samples(
        llm, constrained(30, 0, {"logit_bias": {end: -100, EOS: -100}}, choice=choice)
    )
    assert endless.force_closed and endless.text.split("</think>")[1] in choice
    assert 5 < endless.token_ids.index(end) < 29 - len(choice[1]) // 2
    [hasty] = samples(llm, constrained(30, 0, {"logit_bias": {EOS: 100}}, choice=choice))
    assert hasty.text.removeprefix("</think>") in choice and not hasty.force_closed


def test_a_stop_string_counts_only_where_the_answer_conforms(thinker):
    llm, _, end = thinker
    dot = llm.get_tokenizer().convert_tokens_to_ids(".")
    options = {"stop": ".", "logit_bias": {dot: 9, end: 7, EOS: -100}}
    [output] = samples(llm, constrained(99, 0, options, regex=r"a\.b(\.c)?"))
    thought, answer = output.text.split("</think>")
    assert "." in thought and (answer, output.stop_reason) == ("a.b", ".")


def test_a_lark_grammar_names_any_added_token_bare(thinker):
    llm, start, end = thinker
    grammar = 'start: <think> "hm<think>" </think> /[0-9]/'
    [output] = samples(llm, constrained(30, grammar=grammar), [0, end])
    assert re.fullmatch("<think>hm<think></think>[0-9]", output.text)
    assert output.token_ids[0] == start and output.finish_reason == "stop"


def test_parsers_that_cannot_work_are_refused(babbler):
    with pytest.raises(ValueError, match="without </think>"):
        babbler(structured_outputs_config={"reasoning_parser": "deepseek_r1"})
    with pytest.raises(ValueError, match=r"granite.*qwen3"):
        babbler(reasoning_parser="granite")
