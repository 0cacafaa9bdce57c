from jaxllm.entrypoints.chat_processor import ChatProcessor
from tests.support import greedy


def rendered(llm, messages, template, tokenization_kwargs=None, **variables):
    """Returns the prompt that `chat` would give the model, without running it."""
    processor = ChatProcessor(llm.llm_engine, template)
    prepared = processor.prepare(messages, greedy(1), variables, None, True, tokenization_kwargs)
    [prompt] = prepared.prompts
    if isinstance(prompt, Exception):
        raise prompt
    return prompt
