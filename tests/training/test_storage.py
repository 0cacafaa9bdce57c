"""`save`, `export` and what reads them."""

import shutil
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

from jaxllm import LLM
from jaxllm.entrypoints import storage
from jaxllm.models.loader import orbax_weights, snapshots
from tests.support import COUNT, COUNT_TEXT, GPT2, greedy, reference_logits, run, tiny_llm

TOKENS = np.arange(40)


def arrays(llm):
    return jax.device_get(jax.tree.leaves(llm.model))


def assert_same(llm, expected):
    for ours, theirs in zip(arrays(llm), expected, strict=True):
        assert ours.dtype == theirs.dtype and ours.tobytes() == theirs.tobytes()


def scaled(llm):
    llm.update_weights(jax.tree.map(lambda w: np.asarray(w) * 0.75, llm.model))
    return arrays(llm)


@pytest.mark.parametrize("name", ["gemma3", "phi3-longrope", "gpt2", "qwen2-yarn"])
def test_both_forms_give_the_updated_models_logits(checkpoint, tmp_path, monkeypatch, name):
    from transformers import AutoModelForCausalLM

    monkeypatch.setattr(storage, "_BYTES_A_SHARD", 200_000)
    monkeypatch.setattr(orbax_weights, "_BYTES_A_READ", 200_000)
    llm = tiny_llm(checkpoint(name)[0], max_model_len=64)
    expected = scaled(llm)
    llm.save(tmp_path / "saved")
    llm.export(tmp_path / "exported")
    loaded, logits = tiny_llm(tmp_path / "saved", max_model_len=64), llm.model(TOKENS)
    assert_same(loaded, expected)
    np.testing.assert_array_equal(loaded.model(TOKENS), logits)
    theirs = AutoModelForCausalLM.from_pretrained(
        tmp_path / "exported", attn_implementation="eager"
    )
    np.testing.assert_allclose(reference_logits(theirs, TOKENS.tolist()), logits, atol=1e-4)


def test_16_bits_overrides_and_saving_over_its_own_folder(dummy, tmp_path):
    options = {"hf_overrides": {"rope_theta": 77.0}, "override_generation_config": {"top_k": 3}}
    dummy(dtype="bfloat16", **options).save(tmp_path)
    llm = tiny_llm(tmp_path, dtype="auto")
    for _ in range(2):
        expected = scaled(llm)
        llm.save(tmp_path)
    assert len(list(tmp_path.iterdir())) == 2
    loaded = tiny_llm(tmp_path, dtype="bfloat16")
    assert_same(loaded, expected)
    assert loaded.model_config.hf_config.rope_parameters["rope_theta"] == 77
    assert loaded.get_default_sampling_params().top_k == 3
    loaded.export(tmp_path / "exported")
    assert_same(tiny_llm(tmp_path / "exported", dtype="bfloat16"), expected)


def test_an_engine_outlives_the_folder_that_it_came_from(dummy, tmp_path, monkeypatch):
    dummy().save(tmp_path / "first")
    llm = tiny_llm(tmp_path / "first")
    archived = shutil.move(
        next((tmp_path / "first").glob("snapshot-*")), mkdir(tmp_path / "second")
    )
    shutil.rmtree(tmp_path / "first")
    for _ in range(2):
        llm.save(tmp_path / "second")
    assert_same(tiny_llm(archived), arrays(llm))  # It was never the folder's own.
    monkeypatch.chdir(mkdir(tmp_path / "exported"))
    llm.export(".")
    assert len({path.stat().st_mode for path in Path().iterdir()}) == 1
    assert_same(tiny_llm("."), arrays(llm))
    assert len(llm.embed([1])[0].outputs.embedding) == 64


def mkdir(path):
    path.mkdir()
    return path


@pytest.mark.slow
def test_a_real_model_keeps_its_tokenizer(gpt2, tmp_path):
    gpt2.save(tmp_path)
    llm = LLM(tmp_path, dtype="float32", max_num_seqs=8, max_num_batched_tokens=32)
    assert run(llm, COUNT, greedy(8))[0].outputs[0].text == COUNT_TEXT


def test_an_embedding_model_keeps_its_pooling(tmp_path):
    from sentence_transformers import SentenceTransformer

    llm = LLM("sentence-transformers/all-MiniLM-L6-v2", dtype="float32", max_num_seqs=8)
    llm.save(tmp_path / "saved")
    loaded = LLM(tmp_path / "saved", dtype="float32", max_num_seqs=8)
    loaded.export(tmp_path / "exported")
    expected = SentenceTransformer(str(tmp_path / "exported"), device="cpu").encode(COUNT)
    for each in llm, loaded:
        np.testing.assert_allclose(each.embed(COUNT)[0].outputs.embedding, expected, atol=1e-5)


_KILLED = """
import os, signal, sys, jax
from jaxllm import LLM
from jaxllm.entrypoints import storage

llm = LLM(sys.argv[1], dtype="float32", skip_tokenizer_init=True, max_model_len=32)
llm.update_weights(jax.tree.map(lambda w: jax.device_get(w) * 0, llm.model))
storage._write_description = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
llm.save(sys.argv[1])
"""


def test_a_save_that_is_killed_or_fails_leaves_the_earlier_one_whole(dummy, tmp_path, monkeypatch):
    llm = dummy()
    llm.save(tmp_path)
    earlier = arrays(llm)
    assert subprocess.run([sys.executable, "-c", _KILLED, tmp_path]).returncode == -9
    assert len(list(tmp_path.iterdir())) == 3
    assert_same(tiny_llm(tmp_path), earlier)

    def full(*_):
        raise OSError("No space left on device")

    scaled(llm)
    monkeypatch.setattr(snapshots, "flush", full)
    with pytest.raises(OSError, match="No space"):
        llm.save(tmp_path)
    assert len(list(tmp_path.iterdir())) == 2
    assert_same(tiny_llm(tmp_path), earlier)


@pytest.mark.parametrize("pointer_moves", [False, True])
def test_the_next_save_removes_the_snapshot_that_a_killed_one_left(
    dummy, tmp_path, monkeypatch, pointer_moves
):
    def flush(*paths):
        """Stops a save between its renames, or after both."""
        has_moved = not list(tmp_path.glob("*/jaxllm.json"))
        if paths == (tmp_path,) and has_moved == pointer_moves:
            raise KeyboardInterrupt

    (llm := dummy()).save(tmp_path)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(snapshots, "flush", flush)
        llm.save(tmp_path)
    assert len(list(tmp_path.glob("snapshot-*"))) == 2
    llm.save(tmp_path)
    assert len(list(tmp_path.glob("snapshot-*"))) == 1


def test_saves_and_exports_keep_the_tokenizer_the_template_and_the_pooling(dummy, tmp_path):
    from transformers import AutoTokenizer

    template = "{{ messages[0].content }}{{ ending }}"
    settings = {
        "chat_template": template,
        "default_chat_template_kwargs": {"ending": "!"},
        "pooler_config": {"pooling_type": "MEAN", "use_activation": False},
    }
    llm = dummy(tokenizer=GPT2, skip_tokenizer_init=False, **settings)
    [expected] = llm.embed([1, 2, 3], use_tqdm=False)
    llm.save(tmp_path / "saved")
    tiny_llm(tmp_path / "saved").save(tmp_path / "saved")  # This engine has no tokenizer.
    tiny_llm(tmp_path / "saved").export(tmp_path / "exported")
    assert AutoTokenizer.from_pretrained(tmp_path / "exported").chat_template == template
    loaded = tiny_llm(tmp_path / "exported", skip_tokenizer_init=False)
    [output] = loaded.chat([{"role": "user", "content": "a"}], greedy(1), use_tqdm=False)
    assert output.prompt_token_ids == [64, 0]
    [found] = loaded.embed([1, 2, 3], use_tqdm=False)
    np.testing.assert_allclose(found.outputs.embedding, expected.outputs.embedding, atol=1e-5)


def test_a_tokenizer_that_does_not_load_is_kept_as_files(dummy, tmp_path):
    dummy().save(tmp_path)
    (snapshots.current(tmp_path) / "tekken.json").write_text("{}")
    tiny_llm(tmp_path).save(tmp_path)
    assert (snapshots.current(tmp_path) / "tekken.json").read_text() == "{}"


def test_a_folder_with_other_files_is_left_alone(dummy, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for write in (dummy().save, dummy().export):
        with pytest.raises(FileExistsError, match="new or an empty folder"):
            write(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


FORMAT_1 = Path(__file__).parents[1] / "formats/checkpoint-1"


def empty_the_data(folder):
    for path in folder.glob("*/orbax/**/d/*"):
        path.write_bytes(b"")


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda f: (f / "jaxllm.json").write_text('{"format": 3}'), "format 3.*Upgrade"),
        (lambda f: (f / "jaxllm.json").write_text("{"), "damaged"),
        (lambda f: shutil.rmtree(next(f.glob("snapshot-*"))), "snapshot is missing"),
        (empty_the_data, "damaged"),
    ],
)
def test_a_newer_or_damaged_checkpoint_is_named(tmp_path, spoil, cause):
    spoil(shutil.copytree(FORMAT_1, tmp_path / "copy"))
    with pytest.raises(ValueError, match=cause):
        tiny_llm(tmp_path / "copy")
