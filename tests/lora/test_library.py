"""Which adapters an engine knows, and those that it refuses."""

import dataclasses
import json
import pickle

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from jaxllm.lora.request import LoRARequest
from tests.lora.support import assert_scores, random_adapter
from tests.support import drain, greedy, run


def test_a_request_has_vllms_order_of_fields_and_its_short_names():
    request = LoRARequest("sql", 3, "folder", "base")
    assert (request.name, request.adapter_id, request.path) == ("sql", 3, "folder")
    assert (request.base_model_name, request.load_inplace) == ("base", False)


def test_add_list_pin_and_remove(adapted, tmp_path):
    engine = adapted[0].llm_engine
    random_adapter(adapted[1], tmp_path)
    assert engine.add_lora(LoRARequest("a", 1, tmp_path)) and engine.pin_lora(1)
    for number in range(2, 7):
        engine.add_lora(LoRARequest("a", number, lora_local_path=tmp_path))
    assert engine.list_loras() == {1, 5, 6}
    assert [engine.remove_lora(number) for number in (1, 1, 2)] == [True, False, False]
    with pytest.raises(ValueError, match=r"list_loras\(\), \[5, 6\]"):
        engine.pin_lora(1)


def test_replacing_or_removing_an_adapter_spares_its_running_requests(adapted, tmp_path):
    (llm, base), params = adapted, greedy(9, logprobs=3)
    engine, old = llm.llm_engine, random_adapter(base, tmp_path, 1)
    engine.add_request("old", [1, 2], params, lora_request=LoRARequest("a", 1, tmp_path))
    engine.step()
    new = random_adapter(base, tmp_path, 2)
    with pytest.raises(ValueError, match=r"lora_int_id must .* load_inplace"):
        engine.add_lora(LoRARequest("other", 1, tmp_path))
    engine.add_request(
        "new", [1, 2], params, lora_request=LoRARequest("a", 1, tmp_path, load_inplace=True)
    )
    engine.remove_lora(1)
    outputs = {output.request_id: output for output in drain(engine)}
    assert_scores(old, outputs["old"])
    assert_scores(new, outputs["new"])


def test_other_arrays_under_one_id_are_noticed(adapted):
    def request(value, **options):
        shapes = {"A": (2, 96), "B": (96, 2)}
        tensors = {
            f"model.layers.0.self_attn.q_proj.lora_{k}.weight": np.full(s, value)
            for k, s in shapes.items()
        }
        return LoRARequest(
            "a", 1, lora_tensors=tensors, peft_config={"r": 2, "lora_alpha": 2}, **options
        )

    engine = adapted[0].llm_engine
    assert engine.add_lora(request(0.1)) and engine.add_lora(request(0.1))
    with pytest.raises(ValueError, match="load_inplace"):
        engine.add_lora(request(0.2))
    assert engine.add_lora(request(0.2, load_inplace=True))
    strong = request(0.2, load_inplace=True)
    off = dataclasses.replace(strong, peft_config={"r": 2, "lora_alpha": 0})
    outputs = run(adapted[0], [[1, 2]] * 2, greedy(1, logprobs=3), lora_request=[strong, off])
    assert_scores(adapted[1], outputs[1])
    assert outputs[0].outputs[0].logprobs != outputs[1].outputs[0].logprobs


def tensors(change):
    def edit(folder):
        path = folder / "adapter_model.safetensors"
        save_file(change({name: x.copy() for name, x in load_file(path).items()}), path)

    return edit


def config(**changes):
    def edit(folder):
        path = folder / "adapter_config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))

    return edit


def misnamed(tensors):
    return {k.replace("model.layers", "decoder.layers"): x for k, x in tensors.items()}


def doubled(tensors):
    return tensors | {k.replace(".weight", ".ref.weight"): x.copy() for k, x in tensors.items()}


class Trap:
    def __init__(self, folder):
        self.path = str(folder / "sprung")

    def __reduce__(self):
        return open, (self.path, "w")


def pickled(folder):
    (folder / "adapter_model.safetensors").unlink()
    (folder / "adapter_model.bin").write_bytes(pickle.dumps(Trap(folder)))


FAULTS = {
    "above max_lora_rank=16": ({"r": 17}, None),
    "use_dora": ({"use_dora": True}, None),
    "bias='all'": ({"bias": "all"}, None),
    "embedding or lm_head.*embed_tokens": ({"target_modules": ["embed_tokens", "q_proj"]}, None),
    "embedding or lm_head.*lm_head.lora_A": ({"target_modules": ["lm_head"]}, None),
    "embedding or lm_head.*lm_head.weight": ({"modules_to_save": ["lm_head"]}, None),
    "model.norm.weight.*modules_to_save": ({"modules_to_save": ["model.norm"]}, None),
    "28 keys match no .*decoder.layers": ({}, tensors(misnamed)),
    "shape .* this model": ({}, tensors(lambda t: {k: x[:, :-1].copy() for k, x in t.items()})),
    "lora_A.* are the same tensor": ({}, tensors(doubled)),
    "only lora_A": ({}, tensors(lambda t: {k: x for k, x in t.items() if "lora_A" in k})),
    "no lora_A and lora_B": ({}, tensors(lambda t: {})),
    "not finite": ({}, tensors(lambda t: {k: x * np.nan for k, x in t.items()})),
    "of type int8": ({}, tensors(lambda t: {k: x.astype(np.int8) for k, x in t.items()})),
    "the adapter's rank": ({}, config(r=4)),
    "peft_type='IA3'": ({}, config(peft_type="IA3")),
    "init_lora_weights='pissa'": ({}, config(init_lora_weights="pissa")),
    "alora_invocation_tokens": ({}, config(alora_invocation_tokens=[1])),
    "future_config": ({}, config(future_config={"on": True})),
    "rank_pattern must": ({}, config(rank_pattern={"(": 4})),
    "lora_alpha must": ({}, config(lora_alpha=None)),
    "Pickled": ({}, pickled),
    "cannot be read": ({}, lambda folder: (folder / "adapter_model.safetensors").write_text("x")),
    "adapter_config.json": ({}, lambda folder: (folder / "adapter_config.json").unlink()),
}  # fmt: skip


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("cause", FAULTS)
def test_a_bad_adapter_is_named_and_affects_nothing(adapted, tmp_path, cause):
    (llm, base), (options, spoil) = adapted, FAULTS[cause]
    random_adapter(base, tmp_path, **options)
    if spoil:
        spoil(tmp_path)
    llm.llm_engine.add_request("running", [1, 2], greedy(4, logprobs=1))
    llm.llm_engine.step()
    with pytest.raises(ValueError, match=f"index 1: Adapter 'a': .*{cause}"):
        run(llm, [[1], [2]], greedy(1), lora_request=[None, LoRARequest("a", 1, tmp_path)])
    assert not llm.llm_engine.list_loras() and not (tmp_path / "sprung").exists()
    assert_scores(base, drain(llm.llm_engine)[-1])


@pytest.mark.parametrize(
    ("request_", "cause"),
    [
        (LoRARequest("a", 0, "folder"), "lora_int_id must"),
        (LoRARequest("a", 1), "lora_path must"),
        (LoRARequest("a", 1, lora_tensors={}), "peft_config must"),
        (LoRARequest("a", 1, "/no/such/folder"), "is no folder"),
        ("folder", "LoRARequest"),
    ],
)
def test_a_bad_request_is_skipped_alone(adapted, request_, cause):
    outputs = run(
        adapted[0], [[1]] * 3, greedy(1), lora_request=[request_, None, request_], on_error="skip"
    )
    assert cause in outputs[0].error and not outputs[1].error
    assert outputs[2].error == outputs[0].error.replace("index 0", "index 2")


def test_an_adapter_on_the_hub(adapted, tmp_path, monkeypatch):
    import huggingface_hub

    (llm, base), asked = adapted, set()
    model = random_adapter(base, tmp_path)
    monkeypatch.setattr(
        huggingface_hub,
        "hf_hub_download",
        lambda repo, name, **_: asked.add(repo) or tmp_path / name,
    )
    [output] = run(
        llm, [1], greedy(2, logprobs=1), lora_request=LoRARequest("a", 1, "some/adapter")
    )
    assert_scores(model, output)
    assert asked == {"some/adapter"}
