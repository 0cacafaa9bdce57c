from jaxllm.entrypoints.chat_processor import ChatProcessor
from tests.support import greedy


def rendered(llm, messages, template, tokenization_kwargs=None, **variables):
    """Returns the prompt that `chat` would give the model, without running it."""
    options = {"chat_template": template, "chat_template_kwargs": variables}
    prepared = ChatProcessor(llm.llm_engine).prepare(
        messages, greedy(1), tokenization_kwargs, **options
    )
    [prompt] = prepared.prompts
    if isinstance(prompt, Exception):
        raise prompt
    return prompt
