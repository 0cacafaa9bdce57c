"""Pictures through chat, coroutines, batch files, the server and vLLM's own names."""

import asyncio
import functools
import http.server
import json
import os
import subprocess
import sys
import threading

import numpy as np
import pytest

from jaxllm import AsyncLLM
from jaxllm.cli import main
from jaxllm.multimodal.utils import encode_image_url
from tests.images.support import IMAGE, picture, scoring, with_pictures

WIDE, TALL = picture(67, 41), picture(29, 53)
STRINGS = "{% for m in messages %}{{ m.role + ': ' + m.content }}\n{% endfor %}assistant:"
GREEDY = {"temperature": 0, "max_tokens": 3, "logit_bias": {str(IMAGE): -100}}


def asking(*parts):
    return [{"role": "user", "content": [{"type": "text", "text": "a"}, *parts]}]


def at(url):
    return {"type": "image_url", "image_url": {"url": str(url), "detail": "auto"}}


def best(own, *pictures):
    """Returns transformers' first three tokens for `asking` with these pictures."""
    prompt, tokens = with_pictures(f"user: a{own.mark * len(pictures)}assistant:", *pictures), []
    for _ in range(3):
        logits = own.forward(prompt, tokens)[1].logits[0, -1]
        logits[IMAGE] = -100
        tokens.append(int(logits.argmax()))
    return tokens


@pytest.fixture
def site(tmp_path, monkeypatch):
    """Serves a folder with one picture on loopback. `/to/X` redirects to X."""
    monkeypatch.setenv("no_proxy", "127.0.0.1,localhost")
    (folder := tmp_path / "public").mkdir()
    WIDE.save(folder / "a.png")
    asked = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            if not self.path.startswith("/to/"):
                return super().do_GET()
            self.send_response(302)
            self.send_header("Location", self.path.removeprefix("/to/"))
            return self.end_headers()

        def log_message(self, *_):
            pass

    handler = functools.partial(Handler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", folder, asked
        server.shutdown()


def test_each_kind_of_part_is_the_same_picture(qwen, site):
    (own, llm), (url, folder, _) = qwen, site
    parts = [
        *map(at, (encode_image_url(WIDE), f"{url}/a.png", (folder / "a.png").as_uri())),
        {"type": "image_url", "image_url": f"{url}/to/{url}/a.png"},
        {"type": "image_pil", "image_pil": WIDE},
        {"image_pil": WIDE},
        {"type": "image", "image": np.asarray(WIDE)},
        {"type": "image", "path": folder / "a.png"},
    ]
    outputs = llm.chat([asking(part) for part in parts], scoring(), use_tqdm=False)
    own.check([with_pictures(f"user: a{own.mark}assistant:", WIDE)] * len(parts), outputs)
    for part, cause in [
        ({"type": "video_url", "video_url": {"url": "a"}}, "'video_url' is not supported"),
        ({"type": "input_audio", "input_audio": {}}, "'input_audio' is not supported"),
        ({"type": "image"}, "needs its 'image'"),
        (at(f"{url}/b.png"), r"Picture at index 0 \(.*b.png'\).*404"),
    ]:
        with pytest.raises((ValueError, TypeError), match=cause):
            llm.chat(asking(part), scoring())


def test_a_template_for_texts_gets_the_placeholders_first(qwen):
    own, llm = qwen
    first, second = ({"type": "image_pil", "image_pil": each} for each in (WIDE, TALL))
    messages = [*asking(first), {"role": "assistant", "content": "b"}, *asking(second)]
    outputs = llm.chat(messages, scoring(), chat_template=STRINGS, use_tqdm=False)
    text = f"user: {own.mark}\na\nassistant: b\nuser: {own.mark}\na\nassistant:"
    own.check([with_pictures(text, WIDE, TALL)], outputs)
    blind = "{{ messages[0].content | selectattr('text') | join(attribute='text') }}"
    with pytest.raises(ValueError, match="leaves out pictures"):
        llm.chat(asking(first), scoring(), chat_template=blind)


def test_coroutines(qwen):
    own, llm = qwen
    engine, prompt = AsyncLLM(llm), with_pictures(own.mark, TALL)

    async def generate():
        return [output async for output in engine.generate(prompt, scoring(), "a")][-1]

    async def both():
        return await asyncio.gather(
            engine.chat(asking({"image_pil": WIDE}), scoring(3)), generate()
        )

    chatted, generated = asyncio.run(both())
    engine.shutdown()
    own.check([prompt], [generated])
    assert chatted.outputs[0].token_ids == best(own, WIDE)


@pytest.mark.slow
def test_a_batch_file(family, tmp_path):
    own, path = family("qwen3_vl"), tmp_path / "a.png"
    TALL.save(path)
    chat = {"messages": asking(at(encode_image_url(WIDE))), **GREEDY}
    body = chat | {"return_token_ids": True}
    plain = {"prompt": with_pictures(f"user: a{own.mark}assistant:", str(path)), **GREEDY}
    lines = [
        *[chat, plain] * 10,
        {"messages": asking(at(tmp_path / "absent.png"))},
        {"custom_id": "a", "url": "/v1/chat/completions", "body": body},
    ]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, lines)))
    files = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    main([*map(str, ("batch", own.folder, *files, "--dtype", "float32", "--max-num-seqs", 4))])
    *good, bad, last = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    expected = [best(own, WIDE), best(own, TALL)]
    assert [each["outputs"][0]["token_ids"] for each in good] == expected * 10
    assert "absent.png" in bad["error"]["message"]
    assert last["response"]["body"]["choices"][0]["token_ids"] == expected[0]


def served(server, *parts, **fields):
    from tests.server.support import CHAT, fetch

    body = {"messages": asking(*parts), "return_token_ids": True, **GREEDY, **fields}
    status, reply = fetch(server.url, CHAT, body)
    assert status in (200, 400)
    return reply["choices"][0]["token_ids"] if status == 200 else reply["error"]["message"]


def test_a_server_takes_only_data_urls(qwen, site):
    from jaxllm.server import serve
    from tests.server.support import TEXT, fetch

    (own, llm), (url, folder, asked) = qwen, site
    path = folder / "a.png"
    with serve(llm, port=0) as server:
        assert served(server, at(encode_image_url(WIDE))) == best(own, WIDE)
        for name in f"{url}/a.png", path, path.as_uri(), folder / "absent.png":
            assert "Send a data: URL" in served(server, at(name))
            assert "Send a data: URL" in served(
                server, {"type": "image", "image": {"path": str(name)}}
            )
            status, reply = fetch(server.url, TEXT, {"prompt": with_pictures(own.mark, str(name))})
            assert status == 400 and "Send a data: URL" in reply["error"]["message"]
        huge = {"mm_processor_kwargs": {"min_pixels": 10**12}}
        assert "context length" in served(server, at(encode_image_url(WIDE)), **huge)
    assert not asked


@pytest.mark.slow
def test_a_server_reads_only_the_folder_and_the_hosts_that_its_owner_names(family, site, tmp_path):
    from jaxllm.server import serve

    own, (url, folder, asked) = family("qwen3_vl"), site
    for name in "secret.png", "public-not.png":
        TALL.save(tmp_path / name)
    (folder / "link.png").symlink_to(tmp_path / "secret.png")
    llm = own.llm(allowed_local_media_path=folder, allowed_media_domains=["127.0.0.1"])
    other = url.replace("127.0.0.1", "localhost")  # This is the same server, by another name.
    with serve(llm, port=0) as server:
        for name in f"{url}/a.png", f"{url}/to/{url}/a.png", (folder / "a.png").as_uri():
            assert served(server, at(name)) == best(own, WIDE)
        outside = "../secret.png", "%2e%2e/secret.png", "link.png", "../absent.png"
        for name in *(f"{folder.as_uri()}/{each}" for each in outside), f"{folder}-not.png":
            assert "outside allowed_local_media_path" in served(server, at(name))
        asked.clear()
        disguised = other.replace("//", "//127.0.0.1@"), other.replace("//", "//127.0.0.1:1@")
        for name in other, *disguised, f"{url}/to/{other}":
            assert "not in allowed_media_domains" in served(server, at(f"{name}/a.png"))
        assert "Picture at index 0" in served(server, at(f"{url}/to/{(folder / 'a.png').as_uri()}"))
        assert all(path.startswith("/to/") for path in asked)


_SCRIPT = """
import sys
from vllm import LLM, EngineArgs, SamplingParams
from vllm.assets.image import ImageAsset
from vllm.assets.video import VideoAsset
from vllm.multimodal.image import convert_image_mode
from vllm.multimodal.utils import fetch_image
from vllm.platforms import current_platform
from vllm.transformers_utils.chat_templates import get_chat_template_fallback_path

assert current_platform.is_cpu() and not current_platform.is_rocm()
assert get_chat_template_fallback_path("qwen3_vl", sys.argv[1]) is None
image = convert_image_mode(ImageAsset("stop_sign").pil_image, "RGB")
args = EngineArgs(model=sys.argv[1], max_num_seqs=2, dtype="float32")
args.limit_mm_per_prompt = {"image": 1, "video": 0, "audio": 0, "vision_chunk": 0}
args.mm_processor_cache_gb = 4
data = {"multi_modal_data": {"image": image}, "multi_modal_uuids": {"image": "a"}}
params = SamplingParams(temperature=0, max_tokens=1)
[output] = LLM.from_engine_args(args).generate({"prompt": sys.argv[2], **data}, params)
print(output.outputs[0].token_ids)
"""


@pytest.mark.slow
def test_a_script_with_vllms_names(family, tmp_path):
    own = family("qwen3_vl")
    (cache := tmp_path / "vllm_public_assets").mkdir()
    WIDE.save(cache / "stop_sign.jpg", "PNG")
    (tmp_path / "script.py").write_text(_SCRIPT)
    words = "jaxllm.compat", tmp_path / "script.py", own.folder, f"user: a{own.mark}assistant:"
    env = os.environ | {"VLLM_ASSETS_CACHE": str(tmp_path)}
    printed = subprocess.check_output([sys.executable, "-m", *words], env=env, text=True)
    assert json.loads(printed) == best(own, WIDE)[:1]
