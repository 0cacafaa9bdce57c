"""Counts the long requests that one KV cache holds, with and without freeing behind windows.

    python -m benchmarks.sliding_window

The engines run Gemma 3 4B's 34 layers and windows, made narrow enough for a CPU. The peer is jaxllm
with `disable_hybrid_kv_cache_manager`. The plans that follow are for the full-size model.
"""

import tempfile

import numpy as np

from benchmarks.shapes import write_config
from jaxllm import LLM, EngineArgs, SamplingParams
from jaxllm.engine.startup.build import plan_memory

CONTEXT, _NEW_TOKENS, _REQUESTS = 32768, 1024, 7
_NARROW = {
    "vocab_size": 512, "hidden_size": 32, "intermediate_size": 32, "head_dim": 32,
    "num_attention_heads": 1, "num_key_value_heads": 1,
}  # fmt: skip
_CACHE_BYTES = int(1.1 * CONTEXT * 34 * 2 * 32 * 2)  # One request in every layer, and a tenth more.


def measure(folder: str, *, keep_all: bool) -> tuple[int, int]:
    """Returns the most requests that decoded together, and the cached tokens of a repeated one."""
    with LLM(
        folder,
        load_format="dummy",
        dtype="bfloat16",
        skip_tokenizer_init=True,
        max_model_len=CONTEXT,
        max_num_seqs=16,
        kv_cache_memory_bytes=_CACHE_BYTES,
        disable_hybrid_kv_cache_manager=keep_all,
    ) as llm:
        shape = _REQUESTS, CONTEXT - _NEW_TOKENS
        prompts = np.random.default_rng(0).integers(512, size=shape).tolist()
        params, engine, most = (
            SamplingParams(max_tokens=_NEW_TOKENS, ignore_eos=True),
            llm.llm_engine,
            0,
        )
        for number, prompt in enumerate(prompts):
            engine.add_request(str(number), prompt, params)
        while engine.has_unfinished_requests():
            most = max(most, len(engine.step()))
        [again] = llm.generate([prompts[-1]], SamplingParams(max_tokens=1), use_tqdm=False)
        return most, again.num_cached_tokens or 0


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        for keep_all in False, True:
            most, cached = measure(write_config("gemma-3-4b", folder, **_NARROW), keep_all=keep_all)
            print(
                f"keep_all={keep_all}: {most} requests at once; a repeat has {cached} tokens cached"
            )
        write_config("gemma-3-4b", folder)
        for card in "l4", "h100":
            freed, kept = (
                plan_memory(
                    EngineArgs(folder, max_model_len=CONTEXT, disable_hybrid_kv_cache_manager=off),
                    card,
                ).max_concurrency
                for off in (False, True)
            )
            print(f"planned for {card}: {freed:.1f} against {kept:.1f}, {freed / kept:.1f} times")


if __name__ == "__main__":
    main()
