import pytest

from jaxllm.batch import job
from jaxllm.cli import main
from tests.batch.support import read, text_of
from tests.support import GPT2


@pytest.fixture
def batch(gpt2, tmp_path, monkeypatch):
    """Runs the command on the shared engine. It returns the status and the results."""
    engine, source, target = gpt2.llm_engine, tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    monkeypatch.setattr(engine, "close", lambda: engine.abort_request(gpt2._core.active_ids()))

    def lend(args):
        for name in "chat_template", "served_model_name":
            monkeypatch.setattr(gpt2._core.args, name, getattr(args, name))
        run.args = args
        return engine

    monkeypatch.setattr(job, "LLMEngine", lend)

    def run(requests, *flags, model=GPT2):
        source.write_bytes(requests if isinstance(requests, bytes) else text_of(requests).encode())
        status = main(["batch", model, str(source), str(target), *flags])
        return status, None if status else read(target)

    run.source, run.target = source, target
    return run
