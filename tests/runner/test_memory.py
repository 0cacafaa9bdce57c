"""How large the pool is made."""

import types

import jax
import numpy as np
import pytest

from jaxllm.runner import memory, runner
from tests.support import greedy, random_prompts, run, token_ids

GIB = 2**30


def card(**stats):
    return types.SimpleNamespace(platform="gpu", memory_stats=lambda: stats)


def test_a_card_gives_a_share_of_what_is_free_less_what_is_reserved():
    device = card(bytes_limit=12 * GIB, bytes_in_use=2 * GIB)
    assert memory.pool_bytes(device, 0.5, 3 * GIB, 1) == 2 * GIB
    with pytest.raises(ValueError, match=r"need 6\.0 GiB, and 5\.0 GiB may be used"):
        memory.pool_bytes(device, 0.5, 6 * GIB, 1)


def test_an_allocator_that_reports_nothing_asks_for_a_size():
    with pytest.raises(ValueError, match="kv_cache_memory_bytes"):
        memory.pool_bytes(card(), None, 0, 1)


def test_the_pool_holds_no_more_than_the_limits_can_use(dummy):
    assert dummy(max_num_seqs=2, max_model_len=64)._core.runner.limits.pages == 2 * (4 + 1)


def test_whatever_an_unused_pool_holds_changes_nothing(dummy, monkeypatch):
    prompts = random_prompts([3, 40, 17]) + random_prompts([5, 9], shared=70)
    expected = token_ids(run(dummy(), prompts, greedy(9)))

    def not_a_number(pool, device):
        return ~jax.device_put(np.zeros(pool.shape, pool.dtype), device)

    monkeypatch.setattr(runner, "empty_pool", not_a_number)
    assert token_ids(run(dummy(attention_backend="xla"), prompts, greedy(9))) == expected


def test_an_unset_context_shrinks_to_the_cache_and_a_set_one_fails(dummy, caplog):
    assert dummy(max_model_len=None, num_gpu_blocks_override=5).model_config.max_model_len == 80
    assert "max_model_len is 80" in caplog.text
    with pytest.raises(ValueError, match="at most 80"):
        dummy(max_model_len=81, num_gpu_blocks_override=5)
