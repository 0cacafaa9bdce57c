"""The forms of a prompt with pictures, its limits, and how often a picture is worked on."""

import base64
import io
import json
import shutil
import threading

import numpy as np
import pytest
from PIL import Image

from jaxllm import LLM
from jaxllm.engine.images import intake
from jaxllm.engine.images.embeds import embeds_in
from jaxllm.runner.vision import look_ahead
from jaxllm.runner.vision.tower import TowerRunner
from tests import support
from tests.images.support import CROPPING, IMAGE, Family, picture, scoring, with_pictures
from tests.support import run, slow_case

WIDE, TALL = picture(67, 41), picture(29, 53)


@pytest.fixture
def encoded(monkeypatch):
    """Lists how many views each batch of the tower had."""
    batches, encode = [], TowerRunner.encode

    def counted(self, weights, views, *rest):
        batches.append(len(views))
        return encode(self, weights, views, *rest)

    monkeypatch.setattr(TowerRunner, "encode", counted)
    return batches


def test_token_ids_may_have_placeholders_or_all_the_tokens(qwen):
    own, llm = qwen
    prompt = with_pictures(f"a{own.mark}b{own.mark}", WIDE, TALL)
    whole, short = own.inputs(prompt)[0], own.tokenizer.encode(prompt["prompt"])
    forms = [prompt | {"prompt_token_ids": ids} for ids in (short, whole)]
    forms += [prompt | {"prompt": own.tokenizer.decode(whole)}]
    forms += [prompt | {"multi_modal_uuids": {"image": ["same", "same"]}}]
    own.check([prompt] * 4, outputs := run(llm, forms, scoring()))
    assert outputs[3].prompt == prompt["prompt"]


def test_a_salt_and_a_reset_have_a_picture_encoded_again(qwen, encoded):
    own, llm = qwen
    prompt, counts = with_pictures(own.mark, picture(30, 31, seed=7)), []
    for n, salt in enumerate([None, "a", "b", "a", None]):
        run(llm, prompt | {"prompt": f"{n}{own.mark}", "cache_salt": salt}, scoring(1))
        counts.append(sum(encoded))
    llm.reset_prefix_cache()
    own.check([prompt], run(llm, prompt, scoring(1)))
    llm.reset_mm_cache()
    run(llm, prompt | {"prompt": f"Again {own.mark}"}, scoring(1))
    assert [*counts, sum(encoded)] == [1, 2, 3, 3, 3, 5]


def test_what_cannot_run_is_named(qwen):
    own, llm = qwen
    one = with_pictures(own.mark, WIDE)
    for prompt, options, cause in [
        (with_pictures("None.", WIDE), {}, r"1 picture\(s\), and 0 of the placeholder <image>"),
        (with_pictures(2 * own.mark, WIDE), {}, "1 picture.*2 of"),
        (with_pictures(own.mark), {}, "0 picture.*1 of"),
        (one | {"prompt_token_ids": [IMAGE] * 3}, {}, "1 picture.*3 of"),
        (one | {"multi_modal_data": {"video": [WIDE]}}, {}, "'video' is not supported"),
        (one | {"multi_modal_data": {"audio": ([0.0], 8000)}}, {}, "'audio' is not supported"),
        (one | {"multi_modal_data": WIDE}, {}, "must be a dict"),
        (one, {"mm_processor_kwargs": {"crop": 1}}, "crop=1.*takes size, min_pixels"),
        (one, {"mm_processor_kwargs": {"max_pixels": -1}}, "max_pixels must be an integer"),
        (one, {"mm_processor_kwargs": {"min_pixels": 8000}}, "planned for.*give the engine"),
        (one, {"mm_processor_kwargs": {"min_pixels": 10**12}}, "context length.*max_pixels"),
        (with_pictures(7 * own.mark, *[WIDE] * 7), {}, "context length.*with its pictures"),
        (one, {"tokenization_kwargs": {"truncate_prompt_tokens": 9}}, "cannot shorten.*pictures"),
    ]:
        with pytest.raises(ValueError, match=f"Prompt at index 0: .*{cause}"):
            run(llm, prompt, scoring(1), **options)


@pytest.mark.slow
def test_the_engines_limits(family):
    own = family("gemma3")
    one = with_pictures(own.mark, WIDE)
    with own.llm() as usual, own.llm(language_model_only=True) as plain:
        assert plain.memory_plan.vision == 0 < usual.memory_plan.vision
        assert usual.memory_plan.total - plain.memory_plan.total == usual.memory_plan.vision
    for settings, prompt, cause in [
        ({"language_model_only": True}, one, "Drop language_model_only"),
        ({"limit_mm_per_prompt": {"image": 0, "video": 1}}, one, "limit_mm_per_prompt above 0"),
        (
            {"limit_mm_per_prompt": {"image": {"count": 1, "width": 9}}},
            with_pictures(2 * own.mark, WIDE, TALL),
            "at most 1 picture",
        ),
        ({"max_num_batched_tokens": 15}, one, "max_num_batched_tokens=16 or more"),
        ({"mm_processor_kwargs": {"max_pixels": 5}}, one, "max_pixels=5 is not supported"),
        ({}, with_pictures(own.mark, -np.ones((16, 96))), "enable_mm_embeds must be True"),
    ]:
        with own.llm(**settings) as llm:
            with pytest.raises(ValueError, match=cause):
                run(llm, prompt, scoring(1))
            own.check(["Text runs."], run(llm, "Text runs.", scoring(1)))


def test_the_options_of_the_prompt_win_over_those_of_the_call(qwen):
    own, llm = qwen
    prompt = with_pictures(own.mark, WIDE)
    prompts = [prompt, prompt | {"mm_processor_kwargs": {"size": {"longest_edge": 900}}}]
    outputs = run(llm, prompts, scoring(), mm_processor_kwargs={"max_pixels": 600, "fps": 1})
    for output, most in zip(outputs, (600, 900), strict=True):
        own.check(
            [prompt], [output], options={"size": {"shortest_edge": 256, "longest_edge": most}}
        )


@pytest.mark.parametrize(
    ("name", "options"),
    [
        slow_case("gemma3", {"do_pan_and_scan": True, **CROPPING}),
        slow_case("idefics3", {"do_image_splitting": False}),
        slow_case("gemma4-moe", {"max_soft_tokens": 140}),
        # It has more windows than one chunk may.
        slow_case("qwen2_5_vl", {"size": {"shortest_edge": 9000, "longest_edge": 12000}}),
    ],
)
def test_the_engines_options(family, name, options):
    own = family(name)
    llm = own.llm(mm_processor_kwargs=options, max_num_batched_tokens=None, max_model_len=None)
    prompts = [with_pictures(f"a{own.mark}", each) for each in (WIDE, TALL, picture(99, 2))]
    own.check(prompts, run(llm, prompts, scoring()), options=options)


def test_a_picture_is_encoded_once_wherever_the_questions_stand(qwen, encoded, monkeypatch):
    own, llm = qwen
    images = llm._core.model_runner.images
    images._free = images._free[:128]  # Only three of the pictures can be kept at a time.
    pictures = [picture(60, 40, seed) for seed in range(8)]
    texts = [text for n in range(2) for text in (f"{own.mark} Is it {n}?", f"Is {n} in {own.mark}")]
    prompts = [with_pictures(text, each.copy()) for text in texts for each in pictures]
    outputs = run(llm, prompts, scoring(1))
    own.check(prompts[::5], outputs[::5])
    assert sum(encoded) == len(pictures)


def test_the_prefix_cache_tells_pictures_apart_by_one_pixel(qwen, encoded):
    own, llm = qwen
    first, other = picture(64, 40), picture(64, 40)
    other.putpixel((63, 39), (255, 0, 0))
    prompts = [with_pictures(f"Here is a long lead. {own.mark}?", p) for p in (first, other, first)]
    outputs = [run(llm, prompt, scoring())[0] for prompt in prompts]
    own.check(prompts, outputs)
    assert [each.num_cached_tokens // 16 for each in outputs] == [0, 1, 3] and encoded == [1, 1]


@pytest.mark.slow
def test_sizes_compile_nothing_and_views_share_a_batch(family, encoded):
    own = family("qwen2_5_vl")
    llm = own.llm(max_num_batched_tokens=128, spec_method="none", num_scheduler_steps=1)
    sizes = np.random.default_rng(0).integers(5, 90, (40, 2)).tolist()
    prompts = [with_pictures(own.mark, picture(*size)) for size in sizes]
    for some in prompts[:8], *prompts[8:12], with_pictures(own.mark, picture(9, 9)):
        run(llm, some, scoring(1))
    runner = llm._core.model_runner.images._runner
    programs = runner.embed, runner.project, runner.finish, *runner.merges
    own.check(prompts[12:], run(llm, prompts[12:], scoring(1)))
    assert max(each._cache_size() for each in programs) <= 3 and max(encoded) > 2


def test_files_are_prepared_on_threads_and_only_so_far_ahead(qwen, tmp_path, monkeypatch):
    own, llm = qwen
    ahead, held, threads = llm._core.model_runner.images.look_ahead, [], set()
    monkeypatch.setattr(look_ahead, "BYTES_AHEAD", 3 * (size := 3 * 16 * 16))
    patches = look_ahead._patches

    def recorded(*arguments):
        held.append(ahead.bytes)
        threads.add(threading.current_thread())
        return patches(*arguments)

    monkeypatch.setattr(look_ahead, "_patches", recorded)
    for n in range(30):
        picture(16, 16, n).save(tmp_path / f"{n}.png")
    run(llm, [with_pictures(own.mark, path) for path in tmp_path.iterdir()], scoring(1))
    # A step's own pictures are prepared whatever the limit, and four sequences run at once.
    assert len(held) == 30 and max(held) <= 7 * size and not ahead.bytes
    assert threading.current_thread() not in threads


def test_a_stream_copies_what_it_is_given_and_reads_only_what_fits(qwen, monkeypatch):
    own, llm = qwen
    monkeypatch.setattr(intake, "_HELD_BYTES", 3 * 16 * 16 * 2)
    frame, read, ahead = np.zeros((16, 16, 3), np.uint8), [], []

    def prompts():
        for n in range(10):
            frame[:] = picture(16, 16, n)
            read.append(n)
            yield with_pictures(own.mark, frame)

    for done, output in enumerate(llm.stream(prompts(), scoring(1))):
        ahead.append(len(read) - done)
        own.check([with_pictures(own.mark, picture(16, 16, output.prompt_index))], [output])
    assert len(ahead) == 10 and max(ahead) <= 4


def test_a_file_that_goes_while_it_waits_fails_only_its_own_prompts(qwen, tmp_path, monkeypatch):
    own, llm = qwen
    monkeypatch.setattr(look_ahead, "BYTES_AHEAD", 0)
    paths = [tmp_path / f"{name}.png" for name in ("gone", "kept", "changed", "twin")]
    for path, image in zip(paths, (WIDE, TALL, picture(9, 9), WIDE), strict=True):
        image.save(path)
    llm.enqueue([with_pictures(f"{own.mark}{n}", path) for n, path in enumerate(paths)], scoring())
    paths[0].unlink()
    TALL.save(paths[2])
    gone, kept, changed, twin = llm.wait_for_completion(use_tqdm=False)
    own.check(
        [with_pictures(f"{own.mark}1", TALL), with_pictures(f"{own.mark}3", WIDE)], [kept, twin]
    )
    assert "Picture at index 0: 'changed.png' was changed or removed" in changed.error
    if gone.error is None:  # Its twin may have been read in its place.
        own.check([with_pictures(f"{own.mark}0", WIDE)], [gone])


def features(own, image):
    import torch

    inputs = own.inputs(with_pictures(own.mark, image))[1]
    with torch.no_grad():
        found = own.model.model.get_image_features(**inputs, return_dict=True)
    deeper = getattr(found, "deepstack_features", None) or []
    return torch.cat([each[0] for each in (found.pooler_output, *deeper)], dim=-1), inputs


def test_the_towers_results_may_stand_for_a_picture(qwen, encoded):
    import torch

    own, llm = qwen
    (wide, first), (tall, second) = features(own, WIDE), features(own, TALL)
    grids = torch.cat([first["image_grid_thw"], second["image_grid_thw"]])
    both = {"image_embeds": torch.cat([wide, tall]), "image_grid_thw": grids}
    np.save(buffer := io.BytesIO(), wide.numpy())
    text = {
        "image_embeds": base64.b64encode(buffer.getvalue()).decode(),
        "image_grid_thw": grids[0].tolist(),
    }
    prompt = with_pictures(f"a{own.mark}b{own.mark}", WIDE, TALL)
    forms = [prompt | {"multi_modal_data": {"image": each}} for each in (both, [text, TALL])]
    own.check([prompt] * 2, run(llm, forms, scoring()))
    assert encoded == [1]
    for bad, cause in [
        (wide, "image_grid_thw must be"),
        (text | {"image_embeds": wide[:, :5]}, r"shape \[tokens, 288\]"),
        (text | {"image_embeds": torch.cat([wide, wide])}, f"have {len(wide)} rows"),
        (text | {"image_embeds": wide / 0}, "finite"),
        (text | {"image_embeds": "UEsDBA=="}, "numpy.save"),
    ]:
        with pytest.raises(ValueError, match=cause):
            run(llm, with_pictures(own.mark, bad), scoring())


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llava", "gemma3", "gemma4", "idefics3", "mistral3"])
def test_other_families_take_their_towers_results(family, name):
    own, prompt = family(name), with_pictures(f"a{family(name).mark}b", WIDE)
    rows = features(own, WIDE)[0]
    grid = {"idefics3": [1, 16, 24], "mistral3": [1, 10, 16]}.get(name)
    given = {"image_embeds": rows, "image_grid_thw": grid} if grid else rows[None]
    llm = own.llm(enable_mm_embeds=True)
    own.check([prompt], run(llm, prompt | {"multi_modal_data": {"image": given}}, scoring()))
    assert llm._core.model_runner.images.store is None


@pytest.mark.slow
def test_a_tower_that_is_missing_or_has_changed_stops_only_pictures(family, tmp_path):
    from safetensors.numpy import load_file, save_file

    own, file = family("idefics3"), tmp_path / "model.safetensors"
    shutil.copytree(own.folder, tmp_path, dirs_exist_ok=True)
    before = LLM(tmp_path, dtype="float32", **support.TIGHT)
    save_file({k: v for k, v in load_file(file).items() if "connector" not in k}, file)
    after = LLM(tmp_path, dtype="float32", **support.TIGHT)
    for llm, cause in (before, "folder has changed"), (after, "no tensor connector"):
        llm.update_weights(own.model.named_parameters())
        with pytest.raises(ValueError, match=cause):
            run(llm, with_pictures(own.mark, WIDE), scoring())
        own.check(["Text runs."], run(llm, "Text runs.", scoring()))


@pytest.mark.slow
def test_the_tower_is_found_from_another_working_directory(family, tmp_path, monkeypatch):
    own = family("idefics3")
    monkeypatch.chdir(own.folder.parent)
    llm, prompt = (
        LLM(own.folder.name, dtype="float32", **support.TIGHT),
        with_pictures(own.mark, WIDE),
    )
    monkeypatch.chdir(tmp_path)
    own.check([prompt], run(llm, prompt, scoring()))


@pytest.mark.slow
def test_a_template_without_pictures_gives_way_to_the_processors(family, tmp_path):
    own, folder = family("qwen2_5_vl"), tmp_path / "base"
    shutil.copytree(own.folder, folder)
    processors = own.tokenizer.chat_template
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": processors}))
    (folder / "chat_template.jinja").write_text("{{ tools }}{{ messages[0].content + '!' }}")
    LLM(folder, dtype="float32", **support.TIGHT).export(tmp_path / "copy")
    parts = ["A:", {"image_pil": WIDE}, "B:", {"image_pil": WIDE}]
    tools = [{"type": "function", "function": {"name": "f"}}]
    for each in folder, tmp_path / "copy":
        llm = LLM(each, dtype="float32", **support.TIGHT | {"max_model_len": 256})
        [output] = llm.chat([{"role": "user", "content": parts}], scoring(1))
        assert output.prompt == f"user: A:{own.mark}B:{own.mark}assistant:"
        [output] = llm.chat([{"role": "user", "content": "a"}], scoring(1), tools=tools)
        assert output.prompt.endswith("a!")


def test_pixels_as_wide_as_the_model_are_no_embeddings(qwen):
    own, llm = qwen
    image = picture(96, 20)
    floats = np.asarray(image).transpose(2, 0, 1) / 255
    outputs = run(llm, with_pictures(own.mark, floats), scoring())
    own.check([with_pictures(own.mark, image)], outputs)


@pytest.mark.parametrize(("shape", "dtype"), [((10**9, 0, 96), "f4"), ((10**9, 1, 96), "V0")])
def test_a_few_bytes_are_not_many_embeddings(family, shape, dtype):
    header = {"descr": np.dtype(dtype).str, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file := io.BytesIO(), header)
    given = {"image_embeds": base64.b64encode(file.getvalue()).decode()}
    for enabled, cause in (False, "enable_mm_embeds"), (True, "image_embeds must"):
        with pytest.raises(ValueError, match=cause):
            embeds_in(given, family("qwen3_vl").vision, enabled=enabled)


@pytest.mark.slow
def test_published_smolvlm_gives_transformers_tokens():
    import torch
    from transformers import AutoModelForImageTextToText, AutoProcessor

    name, options = "HuggingFaceTB/SmolVLM-256M-Instruct", {"size": {"longest_edge": 1024}}
    image = Image.new("RGB", (301, 140), "white")
    image.paste("red", (40, 30, 130, 120))
    parts = [{"type": "image", "image": image}, {"type": "text", "text": "Describe the picture."}]
    messages = [{"role": "user", "content": parts}]
    processor = AutoProcessor.from_pretrained(name, backend="pil", **options)
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    inputs = processor(text=text, images=[image], return_tensors="pt")
    model = AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
    expected = model.generate(**inputs, max_new_tokens=24, do_sample=False)[0].tolist()
    llm = LLM(name, dtype="float32", max_model_len=512, mm_processor_kwargs=options)
    [output] = llm.chat(messages, support.greedy(24), use_tqdm=False)
    assert output.prompt_token_ids + output.outputs[0].token_ids == expected
    assert "red" in output.outputs[0].text.lower()


@pytest.mark.slow
def test_qwen3_vls_experts_may_be_stored_either_way_round(tmp_path):
    from safetensors.numpy import load_file, save_file

    own = Family.save("qwen3_vl_moe", tmp_path, save_original_format=False)
    tensors = load_file(file := tmp_path / "model.safetensors")
    stacks = {k: v.swapaxes(1, 2).copy() for k, v in tensors.items() if ".experts." in k}
    assert stacks
    save_file(tensors | stacks, file)
    own.check(prompts := [with_pictures(own.mark, WIDE)], run(own.llm(), prompts, scoring()))
