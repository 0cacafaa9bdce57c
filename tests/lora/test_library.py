"""Which adapters an engine knows, and those that it refuses."""

import copy
import dataclasses
import json
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from jaxllm.lora import files
from jaxllm.lora.base_model import BaseModel
from jaxllm.lora.request import LoRARequest
from jaxllm.sampling_params import BeamSearchParams
from tests.lora.support import assert_scores, random_adapter
from tests.support import drain, greedy, run, tiny_llm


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


def test_a_slow_read_holds_up_no_adapter_that_is_cached(adapted, tmp_path, monkeypatch):
    library, read = adapted[0].llm_engine.input_processor.library(), files.read
    random_adapter(adapted[1], tmp_path)
    first, second = (LoRARequest(str(number), number, tmp_path) for number in (71, 72))
    cached, found = library.get(first), []

    def read_while_another_asks(source):
        found.append(pool.submit(library.get, first).result(timeout=30))
        return read(source)

    monkeypatch.setattr(files, "read", read_while_another_asks)
    with ThreadPoolExecutor() as pool:
        assert [*pool.map(library.get, [second] * 3)] == [cached] * 3
    assert found == [cached]  # Three threads wanted the second, and one read it.
    assert library.remove(71) and library.remove(72)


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


@pytest.mark.parametrize("evicted", [False, True])
def test_an_adapter_whose_files_have_changed_is_refused(adapted, tmp_path, evicted):
    (llm, base), params = adapted, greedy(2, logprobs=3)
    request = LoRARequest("a", 1, tmp_path / "a")

    def use(request):
        for number in range(2, 5) if evicted else ():
            llm.llm_engine.add_lora(LoRARequest("b", number, tmp_path / "b"))
        assert not evicted or 1 not in llm.llm_engine.list_loras()
        return run(llm, [1, 2], params, lora_request=request)[0]

    random_adapter(base, tmp_path / "b")
    old = random_adapter(base, tmp_path / "a", 1)
    llm.llm_engine.add_lora(request)
    random_adapter(base, tmp_path / "a", 1)  # New files with the same content are no change.
    assert_scores(old, use(request))
    new = random_adapter(base, tmp_path / "a", 2)
    with pytest.raises(ValueError, match=r"'a' has changed .*load_inplace"):
        use(request)
    assert_scores(new, use(dataclasses.replace(request, load_inplace=True)))
    if not evicted:
        shutil.rmtree(tmp_path / "a")
    assert_scores(new, use(request))


def test_an_adapter_for_another_base_is_refused(adapted, tmp_path):
    (llm, base), request = adapted, LoRARequest("a", 1, tmp_path / "lora")
    random_adapter(base, request.path)
    (other := copy.deepcopy(base)).save_pretrained(tmp_path / "copy")
    for tensor in other.parameters():
        tensor.data *= 1.01
    other.save_pretrained(tmp_path / "tuned")
    config(base_model_name_or_path=str(tmp_path / "tuned"))(tmp_path / "lora")
    with pytest.raises(ValueError, match=r"trained for .*tuned.*base_model_name"):
        llm.llm_engine.add_lora(request)
    assert llm.llm_engine.add_lora(dataclasses.replace(request, base_model_name="any"))
    config(base_model_name_or_path=str(tmp_path / "copy"))(tmp_path / "lora")
    assert llm.llm_engine.add_lora(LoRARequest("b", 2, request.path))


@pytest.mark.parametrize(
    ("named", "differs"),
    [
        ("meta-llama/Llama-3.1-8B", True),
        ("meta-llama/Llama-3.1-70B-Instruct", True),
        ("meta-llama/Llama-3.1-8B-Instruct", False),
        ("unsloth/meta-llama-3.1-8b-instruct-unsloth-bnb-4bit", False),
        ("hugging-quants/Meta-Llama-3.1-8B-Instruct-AWQ-INT4", False),
        ("/on/another/machine", False),
        (None, False),
    ],
)
def test_names_on_the_hub_are_compared_without_their_variants(named, differs):
    assert BaseModel("meta-llama/Llama-3.1-8B-Instruct", None).differs_from(named, []) == differs


def in_memory(rank, alpha):
    shapes = {"A": (rank, 96), "B": (96, rank)}
    arrays = {
        f"model.layers.0.self_attn.q_proj.lora_{half}.weight": np.full(shape, 0.25)
        for half, shape in shapes.items()
    }
    return LoRARequest("a", 1, lora_tensors=arrays, peft_config={"r": rank, "lora_alpha": alpha})


def test_an_adapter_that_overflows_the_dtype_is_refused(adapted):
    strong = in_memory(2, 1e6)
    assert adapted[0].llm_engine.add_lora(strong)
    llm = tiny_llm(adapted[0].model_config.model, dtype="float16", enable_lora=True)
    with pytest.raises(ValueError, match=r"q_proj .* float16 cannot hold"):
        llm.llm_engine.add_lora(strong)


def test_outputs_are_pickled_and_copied_without_the_adapters_arrays(adapted):
    llm, request = adapted[0], in_memory(16, 1)
    [generated] = run(llm, [1, 2], greedy(1), lora_request=request)
    *_, streamed = llm.stream([1, 2], greedy(2), lora_request=request)
    [failed] = run(llm, [[9999]], greedy(1), lora_request=request, on_error="skip")
    [beams] = llm.beam_search([[1, 2]], BeamSearchParams(2, 1), lora_request=request)
    for output in generated, streamed, failed, beams:
        assert len(pickle.dumps(copy.deepcopy(output))) < 96 * 16 * 8 / 2
    assert generated.lora_request == request
    [again] = run(llm, [1, 2], greedy(1), lora_request=generated.lora_request)
    assert again.outputs[0].token_ids == generated.outputs[0].token_ids
