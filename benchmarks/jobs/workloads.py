"""Defines each job as its users write it, for any engine with vLLM's API.

A job takes the API, the engine, a source of texts and a function that scales its counts. It returns
a function that does the work, reads the results, and says how much work that was.
"""

import functools
import importlib
from collections.abc import Callable
from typing import Any

from benchmarks.jobs.texts import Texts

Work = Callable[[], int]
Scale = Callable[[int], int]
Job = Callable[[Any, Any, Texts, Scale], Work]

_LABELS = "syntax", "classes and objects", "exceptions", "numbers", "modules"
_RECORD: dict[str, Any] = {
    "type": "object",
    "properties": {
        "first_word": {"type": "string", "maxLength": 20},
        "main_subject": {"type": "string", "maxLength": 40},
        "mentions_an_exception": {"type": "boolean"},
        "mentions_a_function": {"type": "boolean"},
        "topic_of_the_text": {"enum": _LABELS},
        "difficulty_from_1_to_5": {"type": "integer", "minimum": 1, "maximum": 5},
    },
    "additionalProperties": False,
}
_RECORD["required"] = [*_RECORD["properties"]]


def _constrained(api: Any, **kind: Any) -> Any:
    module = importlib.import_module(f"{api.__name__}.sampling_params")
    return module.StructuredOutputsParams(**kind)


def _asking(texts: list[str], system: str | None = None) -> list[Any]:
    lead = [{"role": "system", "content": system}] if system else []
    return [[*lead, {"role": "user", "content": text}] for text in texts]


def _tokens(outputs: list[Any]) -> int:
    return sum(len(each.token_ids) for output in outputs for each in output.outputs)


def _score_prompts(llm: Any, prompts: list[Any], params: Any) -> int:
    """Reads the logprob of every prompt token, as lm-eval does."""
    for output in llm.generate(prompts, params, use_tqdm=False):
        pairs = zip(output.prompt_token_ids[1:], output.prompt_logprobs[1:], strict=True)
        assert sum(position[token].logprob for token, position in pairs) < 0
    return len(prompts)


def choices(api: Any, llm: Any, texts: Texts, scale: Scale) -> Work:
    """Five shots, and four endings for each question, as lm-eval sends them."""
    shots = "".join(f"Text: {texts.passage(45)}\n\n" for _ in range(5))
    prompts = [
        {"prompt_token_ids": llm.get_tokenizer().encode(f"{shots}Text: {question} {ending}")}
        for question in [texts.passage(35) for _ in range(scale(16))]
        for ending in [texts.passage(texts.randint(1, 5)) for _ in range(4)]
    ]
    params = api.SamplingParams(temperature=0, prompt_logprobs=1, max_tokens=1, detokenize=False)
    return lambda: _score_prompts(llm, prompts, params)


def documents(api: Any, llm: Any, texts: Texts, scale: Scale) -> Work:
    """Each question goes to every document in turn, and the documents outgrow the cache."""
    passages = [texts.passage(500) for _ in range(12)]
    prompts = [
        f"{passage}\n\nDoes the text say this? {claim}\nAnswer:"
        for claim in [texts.passage(10) for _ in range(scale(4))]
        for passage in passages
    ]
    params = api.SamplingParams(temperature=0, max_tokens=4, ignore_eos=True)
    return lambda: len(llm.generate(prompts, params, use_tqdm=False))


def extract(api: Any, llm: Any, texts: Texts, scale: Scale) -> Work:
    asks = _asking([f"Describe this text in JSON.\n{texts.passage(30)}" for _ in range(scale(24))])
    constraint = _constrained(api, json=_RECORD)
    params = api.SamplingParams(temperature=0, max_tokens=160, structured_outputs=constraint)
    return lambda: _tokens(llm.chat(asks, params, use_tqdm=False))


def label(api: Any, llm: Any, texts: Texts, scale: Scale) -> Work:
    lead = f"Which is this text about: {', '.join(_LABELS)}?\n"
    asks = _asking([lead + text for text in texts.sentences(scale(64))])
    constraint = _constrained(api, choice=[*_LABELS])
    params = api.SamplingParams(temperature=0, structured_outputs=constraint)
    return lambda: len(llm.chat(asks, params, use_tqdm=False))


def perplexity(api: Any, llm: Any, texts: Texts, scale: Scale) -> Work:
    prompts = [texts.passage(texts.randint(100, 300)) for _ in range(scale(16))]
    params = api.SamplingParams(temperature=0, prompt_logprobs=0, max_tokens=1)
    return lambda: _score_prompts(llm, prompts, params)


def chat(api: Any, llm: Any, texts: Texts, scale: Scale, **options: Any) -> Work:
    asks = [f"Explain this: {text}" for text in texts.sentences(scale(32))]
    conversations = _asking(asks, f"You teach Python. {texts.passage(60)}")
    params = [
        api.SamplingParams(
            temperature=0.7, max_tokens=texts.randint(16, 96), ignore_eos=True, **options
        )
        for _ in asks
    ]
    return lambda: _tokens(llm.chat(conversations, params, use_tqdm=False))


def rollouts(api: Any, llm: Any, texts: Texts, scale: Scale) -> Work:
    asks = _asking([f"Give an example of this: {texts.passage(80)}" for _ in range(scale(6))])
    params = api.SamplingParams(n=8, max_tokens=48, ignore_eos=True)
    return lambda: _tokens(llm.chat(asks, params, use_tqdm=False))


def beams(api: Any, llm: Any, texts: Texts, scale: Scale) -> Work:
    prompts = [{"prompt": texts.passage(40)} for _ in range(scale(4))]
    module = importlib.import_module(f"{api.__name__}.sampling_params")
    params = module.BeamSearchParams(beam_width=4, max_tokens=16, ignore_eos=True)
    return lambda: len(llm.beam_search(prompts, params))


def prose(api: Any, llm: Any, texts: Texts, scale: Scale) -> Work:
    """One request that is hard to guess, where drafts have the most to lose."""
    asks = _asking([f"Write a story about this: {texts.passage(20)}"])
    params = api.SamplingParams(max_tokens=scale(96), ignore_eos=True)
    return lambda: _tokens(llm.chat(asks, params, use_tqdm=False))


def embed(api: Any, model: Any, texts: Texts, scale: Scale) -> Work:
    passages = [texts.passage(texts.randint(8, 120)) for _ in range(scale(256))]
    if api.__name__ == "sentence_transformers":
        return lambda: len(model.encode(passages, show_progress_bar=False))
    return lambda: len(model.embed(passages, use_tqdm=False))


def score(api: Any, model: Any, texts: Texts, scale: Scale) -> Work:
    query = texts.passage(10)
    passages = [texts.passage(texts.randint(8, 120)) for _ in range(scale(256))]
    if api.__name__ == "sentence_transformers":
        return lambda: len(model.predict([(query, p) for p in passages], show_progress_bar=False))
    return lambda: len(model.score(query, passages, use_tqdm=False))


def one_token_labels(api: Any, llm: Any, texts: Texts, scale: Scale, *, by_id: bool) -> Work:
    contexts = [f"{texts.passage(40)}\nGrade:" for _ in range(scale(48))]
    labels = [f" {letter}" for letter in "ABCDEFGHIJKLMNOPQRST"]
    if by_id:
        ids = [llm.get_tokenizer().encode(label)[-1] for label in labels]
        params = api.SamplingParams(max_tokens=1, logprob_token_ids=ids)
        return lambda: sum(
            bool(output.outputs[0].logprobs[0])
            for output in llm.generate(contexts, params, use_tqdm=False)
        )
    pairs = [(context, label) for context in contexts for label in labels]
    return lambda: len(llm.loglikelihood(pairs, use_tqdm=False)) // len(labels)


def host(
    api: Any, llm: Any, texts: Texts, scale: Scale, read: bool = False, **options: Any
) -> Work:
    """A one-layer model has no use for real text. Logprobs are read only with `read`."""
    prompts = [texts.choices(range(20, 500), k=12) for _ in range(scale(512))]
    params = api.SamplingParams(max_tokens=64, ignore_eos=True, **options)

    def work() -> int:
        outputs = llm.generate(prompts, params, use_tqdm=False)
        assert not read or all(output.outputs[0].logprobs for output in outputs)
        return _tokens(outputs)

    return work


_PENALISED: dict[str, Any] = {"repetition_penalty": 1.1, "top_p": 0.9}
JOBS: dict[str, Job] = {
    **{job.__name__: job for job in (choices, documents, extract, label, perplexity)},
    **{job.__name__: job for job in (chat, rollouts, beams, prose, embed, score)},
    "penalties": functools.partial(chat, **_PENALISED),
    "likelihood": functools.partial(one_token_labels, by_id=False),
    "token-ids": functools.partial(one_token_labels, by_id=True),
    "host": host,
    "host-logprobs": functools.partial(host, logprobs=5),
    "host-logprobs-read": functools.partial(host, read=True, logprobs=5),
    "host-penalties": functools.partial(host, **_PENALISED),
}
