"""A file that cannot be fetched is not a file that is absent. A loopback server is the Hub."""

import hashlib
import http.server
import json
import threading

import huggingface_hub
import pytest

from jaxllm import EngineArgs
from jaxllm.engine.text.tokenizer import load_tokenizer
from jaxllm.models.loader.pooling import Pipeline, copy_files
from jaxllm.models.loader.sentence_transformers import GENERAL_FILE
from jaxllm.models.loader.source import Source

COMMIT = "a" * 40
INDEX = b'{"weight_map": {"a": "model-1.safetensors", "b": "model-2.safetensors"}}'


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Yields a source and its files. A number in place of a file is the status that it gets."""
    files = {"config.json": b"{}"}

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            found = files.get("*") or files.get(self.path.rpartition("/")[2], 404)
            body = found if isinstance(found, bytes) else b""
            self.send_response(200 if body else found)
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("ETag", hashlib.sha1(body).hexdigest())
            self.send_header("Content-Length", str(len(body)))
            if code := {404: "EntryNotFound", 401: "GatedRepo"}.get(found):
                self.send_header("X-Error-Code", code)
            self.end_headers()
            self.wfile.write(body * (self.command == "GET"))

        def do_HEAD(self):
            self.do_GET()

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        template = (
            f"http://127.0.0.1:{server.server_port}/{{repo_id}}/resolve/{{revision}}/{{filename}}"
        )
        monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr("time.sleep", lambda _: None)  # Between the library's retries.
        yield Source("a/b", COMMIT, str(tmp_path), False), files
        server.shutdown()


def test_an_outage_names_the_file_and_a_recorded_absence_stays_one(hub):
    source, files = hub
    assert source.find("generation_config.json") is None
    files["*"] = 503
    assert source.find("generation_config.json") is None
    with pytest.raises(OSError, match=r"modules\.json .* could not be fetched"):
        source.find("modules.json")
    with pytest.raises(OSError, match=r"model\.safetensors.* could not be fetched"):
        source.weight_files()


def test_what_an_embedding_model_loaded_from_can_be_copied_in_an_outage(hub, tmp_path):
    source, files = hub
    modules = [("Transformer", ""), ("Pooling", "1_Pooling"), ("Normalize", "2_Normalize")]
    files["modules.json"] = json.dumps([{"type": t, "path": p} for t, p in modules]).encode()
    files["sentence_bert_config.json"] = b'{"max_seq_length": 9}'
    files["config.json"] = b'{"pooling_mode": "mean"}'
    for name in "modules.json", "sentence_bert_config.json", "1_Pooling/config.json", GENERAL_FILE:
        source.find(name)
    files["*"] = 503
    copy_files(source, tmp_path / "copy")
    assert Pipeline.read(Source(str(tmp_path / "copy"))) == Pipeline.read(source)
    assert Pipeline.read(source).modes == ("mean",)


def test_with_the_hub_turned_off_an_unknown_file_gets_a_warning(hub, monkeypatch, caplog):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert hub[0].find("modules.json") is None and "modules.json" in caplog.text


@pytest.mark.parametrize("sharded", [False, True])
def test_a_gated_model_loads_from_the_cache_without_a_token(hub, sharded):
    source, files = hub
    weights = ["model-1.safetensors", "model-2.safetensors"] if sharded else ["model.safetensors"]
    files |= {name: name.encode() for name in weights}
    files |= {"model.safetensors.index.json": INDEX} if sharded else {}
    for name in files:
        source.require(name)
    files["*"] = 401
    assert [path.name for path in source.weight_files()] == weights


@pytest.mark.parametrize("config", [b"{}", b'{"chat_template": "an older one"}'])
def test_an_outage_is_not_taken_for_a_missing_chat_template(hub, dummy_folder, config):
    source, files = hub
    files |= {"tokenizer.json": b"{}", "tokenizer_config.json": config, "chat_template.jinja": 503}
    options = {"tokenizer_revision": COMMIT, "download_dir": source.download_dir, "hf_token": False}
    args = EngineArgs(dummy_folder, tokenizer=source.name, **options)
    with pytest.raises(OSError, match=r"chat_template\.jinja .* could not be fetched"):
        load_tokenizer(args, args.create_model_config())
