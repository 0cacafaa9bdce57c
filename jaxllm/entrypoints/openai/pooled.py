"""Writes the responses of the routes that pool: embeddings, classes, scores and rankings."""

import base64
import time
from collections.abc import Mapping
from typing import Any

from jaxllm.entrypoints.asks import Json
from jaxllm.entrypoints.openai.bodies import CLASSIFY, EMBEDDINGS, RERANK, Form


def pooled_body(
    form: Form, name: str, model: str, outputs: list[Any], labels: Mapping[int, str] | None = None
) -> Json:
    """Returns the body for the results of all the prompts. `labels` names a model's classes."""
    read = sum(len(output.prompt_token_ids) for output in outputs)
    body: Json = {"model": model, "usage": {"prompt_tokens": read, "total_tokens": read}}
    results = [output.outputs for output in outputs]
    if form.url == RERANK:
        return {"id": name, "results": _ranking(form, [each.score for each in results])} | body
    if form.url == EMBEDDINGS:
        data = [_embedding(each.data, form.encoding) for each in results]
    else:
        body |= {"id": name, "created": int(time.time())}
        if form.url == CLASSIFY:
            data = [_classes(each.data.tolist(), labels or {}) for each in results]
        else:
            data = [{"object": "score", "score": each.score} for each in results]
    return {"object": "list", "data": [{"index": n} | each for n, each in enumerate(data)]} | body


def _embedding(data: Any, encoding: str) -> Json:
    vector = data.astype("<f4")
    written = vector.tolist() if encoding == "float" else base64.b64encode(vector).decode()
    return {"object": "embedding", "embedding": written}


def _classes(probs: list[float], labels: Mapping[int, str]) -> Json:
    # An adapter with a head of another size has classes that the model does not name.
    label = labels.get(probs.index(max(probs))) if len(labels) == len(probs) else None
    return {"label": label, "probs": probs, "num_classes": len(probs)}


def _ranking(form: Form, scores: list[float]) -> list[Json]:
    order = sorted(range(len(scores)), key=lambda index: -scores[index])[: form.top_n or None]
    return [
        {"index": index, "relevance_score": scores[index]}
        | ({"document": {"text": form.documents[index]}} if form.documents else {})
        for index in order
    ]
