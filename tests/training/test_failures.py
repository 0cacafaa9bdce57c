"""Edits that cannot be applied, disks that fill up, and engines that are in the way."""

import contextlib
import resource

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

from jaxllm.models.loader import loading
from tests.support import greedy, run, tiny_llm, token_ids


@contextlib.contextmanager
def full_disk(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_model_that_differs_in_more_than_its_weights_is_refused(dummy):
    llm = dummy(hf_overrides={"tie_word_embeddings": False})
    expected = token_ids(run(llm, [1], greedy(4)))
    for path, edit in {
        "norm.eps": lambda m: setattr(m.norm, "eps", 1.0),
        "layers.1.window": lambda m: setattr(m.layers[1], "window", 2),
        "layers.0.activation": lambda m: setattr(m.layers[0], "activation", jax.nn.relu),
        "layers": lambda m: m.layers.pop(),
        "lm_head": lambda m: setattr(m, "lm_head", None),
    }.items():
        edit(model := jax.tree.map(lambda array: array * 2, llm.model))
        with pytest.raises(ValueError, match=f"'{path}.*Nothing was changed"):
            llm.update_weights(model)
    assert token_ids(run(llm, [1], greedy(4))) == expected


@pytest.mark.parametrize("method", ["save", "export"])
def test_a_full_disk_gives_one_error_that_names_the_path(dummy, tmp_path, caplog, method):
    llm = dummy()
    with full_disk(20_000), pytest.raises(OSError, match=f"{tmp_path}.*File too large") as caught:
        getattr(llm, method)(tmp_path)
    assert "File too large" in str(caught.value.__cause__)
    assert not [record for record in caplog.records if record.levelname == "ERROR"]
    getattr(llm, method)(tmp_path)


def test_an_engine_that_is_in_the_way_is_named(dummy, monkeypatch):
    monkeypatch.setattr("jaxllm.runner.devices.free_memory.host_bytes", lambda: 2**40)
    first = dummy()
    monkeypatch.setattr("jaxllm.runner.devices.free_memory.host_bytes", lambda: 1000)
    with pytest.raises(
        ValueError, match=r"of this process.*hold.*MiB: call llm.close\(\)|GiB: call llm.close"
    ):
        dummy()
    first.close()


def test_an_unfinished_update_stops_all_use_until_it_is_completed(
    checkpoint, tmp_path, monkeypatch
):
    folder, model = checkpoint("qwen2")
    llm, stacked, calls = tiny_llm(folder), loading.stacked, []
    expected = token_ids(run(llm, [1], greedy(4)))
    q, k = (f"model.layers.0.self_attn.{part}_proj.weight" for part in "qk")
    old = {name: model.state_dict()[name].numpy() for name in ("model.norm.weight", q, k)}

    def out_of_memory(*args):
        calls.append(args)
        if calls[1:]:
            raise MemoryError
        return stacked(*args)

    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(loading, "stacked", out_of_memory)
        llm.update_weights({name: -tensor for name, tensor in old.items()})
    llm.update_weights({q: old[q]})  # K shares its array, and has yet to come.
    for use in lambda: run(llm, [1], greedy(1)), lambda: llm.model, lambda: llm.save(tmp_path):
        with pytest.raises(RuntimeError, match=r"cut short before .*k_proj"):
            use()
    llm.update_weights(old)
    assert token_ids(run(llm, [1], greedy(4))) == expected


def test_weight_decay_leaves_gemma_4s_layer_scalar_alone(checkpoint, tmp_path):
    folder, model = checkpoint("gemma4-moe")
    llm = tiny_llm(folder)
    llm.update_weights(jax.tree.map(lambda weight: np.asarray(weight) * 0.5, llm.model))
    llm.export(tmp_path)
    exported = load_file(tmp_path / "model.safetensors")
    for name, factor in ("model.layers.1.layer_scalar", 1), ("model.norm.weight", 0.5):
        np.testing.assert_array_equal(exported[name], model.state_dict()[name].numpy() * factor)
