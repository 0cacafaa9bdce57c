"""A dataset through a real Ray cluster on this machine."""

import os
import signal
import types

import pytest

from jaxllm import SamplingParams
from jaxllm.sampling_params import StructuredOutputsParams
from tests.images.support import Family, picture, scoring, with_pictures
from tests.images.test_interfaces import asking, at, best
from tests.support import COUNT, COUNT_TEXT, GPT2, assert_greedy, greedy, random_prompts

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def ray():
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    # Ray lowers its workers' priority, so they would starve beside the other tests.
    os.environ["RAY_worker_niceness"] = "0"  # noqa: SIM112 - this is Ray's spelling
    import ray

    sizes = {"num_cpus": 4, "num_gpus": 0, "object_store_memory": 2**28}
    ray.init("local", include_dashboard=False, _node_ip_address="127.0.0.1", **sizes)
    yield ray
    ray.shutdown()


def test_a_worker_that_is_killed_halfway_loses_and_doubles_nothing(ray, checkpoint, tmp_path):
    from jaxllm.ray_data import generate

    (folder, model), prompts = checkpoint("qwen2"), random_prompts([4, 9] * 60)
    marker = tmp_path / "killed"

    def columns(output):
        if output.prompt_token_ids == prompts[60] and not marker.exists():
            marker.write_text(str(os.getpid()))
            os.kill(os.getpid(), signal.SIGKILL)
        return {"tokens": output.outputs[0].token_ids, "worker": os.getpid()}

    rows = [{"id": n, "prompt": prompt} for n, prompt in enumerate(prompts)]
    settings = {
        "dtype": "float32",
        "skip_tokenizer_init": True,
        "max_num_seqs": 8,
        "max_num_batched_tokens": 8,
    }
    dataset = ray.data.from_items(rows, override_num_blocks=12)
    results = generate(
        dataset, folder, greedy(3), workers=2, batch_size=10, columns=columns, **settings
    ).take_all()
    assert sorted(row["id"] for row in results) == list(range(120))
    assert {row["worker"] for row in results} - {int(marker.read_text())}
    for row in results:
        sample = types.SimpleNamespace(token_ids=list(row["tokens"]))
        assert_greedy(
            model,
            [types.SimpleNamespace(prompt_token_ids=prompts[row["id"]], outputs=[sample])],
            3,
            1e-4,
        )


def test_each_row_has_a_seed_that_no_worker_or_batch_changes(ray, dummy_folder):
    from jaxllm.ray_data import generate

    dataset = ray.data.from_items(
        [{"id": n, "prompt": [1]} for n in range(24)], override_num_blocks=4
    )
    settings = {"load_format": "dummy", "skip_tokenizer_init": True, "dtype": "float32"}
    settings |= {"max_model_len": 32, "max_num_seqs": 8, "max_num_batched_tokens": 8, "seed": 3}

    def sampled(**options):
        params = SamplingParams(max_tokens=6, ignore_eos=True)
        rows = generate(dataset, dummy_folder, params, **settings, **options).take_all()
        assert set(rows[0]) == {"id", "prompt", "text", "token_ids", "finish_reason", "error"}
        return {row["id"]: tuple(row["token_ids"]) for row in rows}

    first = sampled(workers=1, batch_size=24)
    assert len(set(first.values())) == 24 and first == sampled(workers=2, batch_size=5)


def test_conversations_params_by_row_and_a_bad_row(ray):
    from jaxllm.ray_data import generate

    turn = [{"role": "user", "content": COUNT}]
    rows = [
        {"messages": turn, "most": 8},
        {"messages": [], "most": 3},
        {"messages": turn, "most": 0},
        {"messages": turn, "most": 1},
    ]
    settings = {"dtype": "float32", "max_num_seqs": 1, "chat_template": "{{ messages[0].content }}"}

    def params(row):
        return SamplingParams(temperature=0, max_tokens=row["most"])

    results = {
        r["most"]: r
        for r in generate(ray.data.from_items(rows), GPT2, params, **settings).take_all()
    }
    assert [results[most]["text"] for most in (8, 3, 1)] == [COUNT_TEXT, None, " four"]
    assert "max_tokens" in results[0]["error"]
    assert "conversation" in results[3]["error"] and results[8]["error"] is None


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"sampling_params": SamplingParams(n=2)}, "columns"),
        ({"seed": "0"}, "seed"),
        ({"dtype": "x"}, "dtype"),
    ],
)
def test_mistakes_fail_on_the_driver(ray, options, cause):
    from jaxllm.ray_data import generate

    with pytest.raises(ValueError, match=cause):
        generate(ray.data.range(1), GPT2, **options)


def test_a_rows_prompt_does_not_depend_on_the_others_and_forced_ends_are_marked():
    import pyarrow

    from jaxllm.ray_data import _ROW, _Worker

    def row(arguments):
        call = {"function": {"name": "f", "arguments": arguments}}
        return [{"role": "assistant", "tool_calls": [call]}]

    template = (
        "{% set call = messages[0].tool_calls[0].function %}"
        "He said {{ call.name }}{{ call.arguments | tojson }}"
    )
    settings = {"chat_template": template, "max_model_len": 64, "max_num_seqs": 2}
    rows = [row('{"city": "Oslo"}'), row('{"n": 2}')]
    table = pyarrow.table({"messages": rows, _ROW: [0, 1]})
    constraint = StructuredOutputsParams(regex=r"[a-z ]{30,}!")
    worker = _Worker(GPT2, settings, greedy(20, structured_outputs=constraint), None, None)
    outputs, _ = worker._outputs(table, "messages", [0, 1])
    assert [output.prompt for output in outputs] == [
        'He said f{"city": "Oslo"}',
        'He said f{"n": 2}',
    ]
    assert worker(table)["force_closed"].to_pylist() == [True, True]
    # In a struct, the key of another row's call is a null, which may or may not be meant.
    mixed = pyarrow.table({"messages": [row({"city": "Oslo"}), row({"n": 2})], _ROW: [0, 1]})
    assert all("JSON text" in error for error in worker(mixed)["error"].to_pylist())


@pytest.mark.parametrize("column", ["prompt", "messages", "beside"])
def test_rows_with_pictures(ray, tmp_path, column):
    from jaxllm.ray_data import generate

    own, pictures, rows = Family.save("qwen3_vl", tmp_path), [picture(30, 41), picture(50, 9)], []
    for n, each in enumerate(pictures):
        each.save(path := tmp_path / f"{n}.png")
        prompt = with_pictures(f"user: a{own.mark}assistant:", path.read_bytes())
        forms = {"prompt": {"prompt": prompt}, "messages": {"messages": asking(at(path))}}
        rows.append({"id": n, **forms.get(column, prompt)})
    results = generate(
        ray.data.from_items(rows), str(tmp_path), scoring(3, logprobs=None), dtype="float32"
    )
    found = {row["id"]: list(row["token_ids"]) for row in results.take_all()}
    assert found == {n: best(own, each) for n, each in enumerate(pictures)}
