"""`LLM.chat`: what the template is given, and what the model then reads."""

import pytest

from jaxllm import LLM
from tests.entrypoints.support import rendered
from tests.support import COUNT, COUNT_TEXT, GPT2, greedy, run

HELLO = {"role": "user", "content": "Hello"}
PLAIN = "{% for m in messages %}{{ m.content }}{% endfor %}"


def prompts(llm, messages, **options):
    return [output.prompt for output in llm.chat(messages, greedy(1), False, **options)]


def test_conversations_go_through_the_models_template(smol):
    system = {"role": "system", "content": "Be brief."}
    parts = {"role": "user", "content": [{"type": "text", "text": text} for text in "ab"]}
    frame = "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\n{}<|im_end|>\n"
    reply = "<|im_start|>assistant\n"
    assert prompts(smol, [system, HELLO]) == [frame.format("Hello") + reply]
    assert prompts(smol, [[system, HELLO], [system, parts]], add_generation_prompt=False) == [
        frame.format("Hello"),
        frame.format("a\nb"),
    ]
    begun = [system, HELLO, {"role": "assistant", "content": "Good"}]
    assert prompts(smol, begun, add_generation_prompt=False, continue_final_message=True) == [
        frame.format("Hello") + reply + "Good"
    ]


def test_a_template_may_be_text_or_a_file(llm, tmp_path):
    (file := tmp_path / "plain.jinja").write_text(PLAIN)
    for template in (PLAIN, str(file), file):
        [output] = llm.chat([{"role": "user", "content": COUNT}], greedy(8), chat_template=template)
        assert output.outputs[0].text == COUNT_TEXT


def test_tools_keywords_parts_and_parsed_arguments_reach_the_template(llm):
    call = {"type": "function", "function": {"name": "add", "arguments": '{"x": 7}'}}
    assert prompts(
        llm,
        [HELLO, {"role": "assistant", "tool_calls": [call]}],
        chat_template="{{ tools[0].name }} {{ mood }} {{ messages[0].content[0].text }} "
        "{% set f = messages[1].tool_calls[0].function %}{{ f.name }} {{ f.arguments.x }}",
        chat_template_content_format="openai",
        tools=[{"name": "add"}],
        chat_template_kwargs={"mood": "calm"},
    ) == ["add calm Hello add 7"]


def test_generate_adds_bos_and_chat_leaves_that_to_the_template(dummy, tmp_path):
    from transformers import AutoTokenizer

    AutoTokenizer.from_pretrained(GPT2, add_bos_token=True).save_pretrained(tmp_path)
    llm = dummy(
        skip_tokenizer_init=False,
        tokenizer=str(tmp_path),
        hf_overrides={"vocab_size": 50257},
        chat_template="{{ bos_token }}" + PLAIN,
    )
    outputs = [
        *llm.chat([HELLO], greedy(1), use_tqdm=False),
        *run(llm, ["Hello", ""], greedy(1)),
        *run(llm, "Hello", greedy(1), tokenization_kwargs={"add_special_tokens": False}),
    ]
    bos, hello = 50256, 15496
    assert [o.prompt_token_ids for o in outputs] == [[bos, hello], [bos, hello], [bos], [hello]]


@pytest.mark.parametrize(
    ("conversation", "error", "cause"),
    [
        ([], TypeError, "non-empty list"),
        (["Hello"], TypeError, "'role'"),
        ([{"role": "user"}], TypeError, "no 'content'"),
        ([{"role": "user", "content": 0}], TypeError, "string or a list of parts"),
        ([{"role": "user", "content": [{"image_url": "a"}]}], ValueError, "no vision tower"),
        ([{"role": "assistant", "tool_calls": ["add"]}], TypeError, "tool call"),
        ([{"role": "assistant", "tool_calls": [{"function": None}]}], TypeError, "tool call"),
        ([{"role": "assistant", "tool_calls": [{"custom": {"name": "a"}}]}], TypeError, "'name'"),
        ([HELLO | {"images": ["a.png"]}], ValueError, "images.*as parts"),
    ],
)
def test_a_bad_conversation_is_named_by_index(llm, conversation, error, cause):
    with pytest.raises(error, match=f"index 1: .*{cause}"):
        prompts(llm, [[HELLO], conversation], chat_template=PLAIN)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({}, "no chat template"),
        ({"chat_template": "missing.jinja"}, "a file that exists"),
        ({"chat_template": "{{ raise_exception('Roles must alternate') }}"}, "must alternate"),
        ({"chat_template": "{% for %}"}, "index 0"),
        ({"chat_template": PLAIN, "continue_final_message": True}, "add_generation_prompt"),
        ({"chat_template": PLAIN, "chat_template_content_format": "x"}, "content_format"),
    ],
)
def test_a_bad_template_or_option_is_named(llm, options, cause):
    with pytest.raises(ValueError, match=cause):
        prompts(llm, [HELLO], **options)


def test_the_engines_template_variables_are_defaults(dummy):
    llm = dummy(
        skip_tokenizer_init=False,
        tokenizer=GPT2,
        hf_overrides={"vocab_size": 50257},
        chat_template=PLAIN + " {{ mood }} {{ enable_thinking }}",
        default_chat_template_kwargs={"mood": "calm", "enable_thinking": False},
    )
    for variables, expected in (
        ({}, "Hello calm False"),
        ({"mood": "glad"}, "Hello glad False"),
        ({"reasoning_effort": "high"}, "Hello calm True"),
    ):
        assert rendered(llm, [HELLO], None, **variables) == expected


def test_a_mistyped_template_file_fails_at_start():
    with pytest.raises(ValueError, match="a file that exists"):
        LLM(GPT2, chat_template="missing.jinja")


def test_chat_needs_a_tokenizer(tiny):
    with pytest.raises(ValueError, match="skip_tokenizer_init"):
        prompts(tiny, [HELLO])
