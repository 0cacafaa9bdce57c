"""Teaches GPT-2 to write numbers, by REINFORCE with a hand-written Adam.

The engine and the gradient share one set of weights.
"""

import argparse
import functools
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxllm import LLM, SamplingParams

PROMPTS = [
    "My favourite thing is",
    "Yesterday I went to",
    "The report says that",
    "We need to find",
]
SAMPLES, NEW_TOKENS, LEARNING_RATE = 4, 8, 5e-5  # All prompts have four tokens.


def loss(model: Any, tokens: jax.Array, advantages: jax.Array) -> jax.Array:
    """Of tokens [samples, length] with advantages [samples]."""
    logprobs = jax.nn.log_softmax(model(tokens[:, :-1])[:, -NEW_TOKENS:])
    chosen = jnp.take_along_axis(logprobs, tokens[:, -NEW_TOKENS:, None], axis=2)
    return -(chosen.sum(axis=(1, 2)) * advantages).mean()


@functools.partial(jax.jit, donate_argnums=(0, 1))
def improve(model: Any, moments: Any, step: int, tokens: jax.Array, advantages: jax.Array) -> Any:
    gradient = jax.grad(loss)(model, tokens, advantages)
    mean = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, moments[0], gradient)
    square = jax.tree.map(lambda s, g: 0.99 * s + 0.01 * g * g, moments[1], gradient)
    rate = LEARNING_RATE * jnp.sqrt(1 - 0.99**step) / (1 - 0.9**step)
    model = jax.tree.map(lambda w, m, s: w - rate * m / (jnp.sqrt(s) + 1e-8), model, mean, square)
    return model, (mean, square)


def main(iterations: int) -> None:
    llm = LLM(
        "openai-community/gpt2",
        dtype="float32",  # Small updates would round to nothing in 16 bits.
        gpu_memory_utilization=0.3,  # The rest is for the gradient and Adam's moments.
        max_num_seqs=16,
        max_model_len=16,
    )
    tokenizer, model, compiled = llm.get_tokenizer(), llm.model, []
    moments = jax.tree.map(jnp.zeros_like, (model, model))
    params = SamplingParams(n=SAMPLES, max_tokens=NEW_TOKENS, ignore_eos=True)

    def count(event: str, duration_secs: float, **_: Any) -> None:
        compiled.append(event.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(count)
    for step in range(1, iterations + 1):
        begun, outputs = time.perf_counter(), llm.generate(PROMPTS, params, use_tqdm=False)
        tokens = np.array([o.prompt_token_ids + s.token_ids for o in outputs for s in o.outputs])
        pieces = tokenizer.batch_decode(tokens[:, -NEW_TOKENS:].reshape(-1, 1).tolist())
        digits = np.array([piece.strip().isdigit() for piece in pieces], np.float32)
        rewards = digits.reshape(len(tokens), -1).mean(axis=1)
        advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-6)

        model, moments = improve(model, moments, step, tokens, advantages)
        llm.update_weights(model)  # The engine's old arrays were donated.

        seconds, text = time.perf_counter() - begun, outputs[0].outputs[0].text
        figures = f"reward {rewards.mean():.2f} compiled {sum(compiled):2} {seconds:4.1f} s"
        print(f"{step:3} {figures} {text!r}")
        compiled.clear()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--iterations", type=int, default=50)
    main(parser.parse_args().iterations)
