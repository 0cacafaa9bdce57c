"""Defines the server's routes."""

import functools
import time
from collections.abc import Callable

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException

from jaxllm import __version__
from jaxllm.async_llm import AsyncLLM
from jaxllm.entrypoints.asks import Json
from jaxllm.entrypoints.openai.bodies import ALIASES, INPUTS, RESPONSES
from jaxllm.entrypoints.openai.tokens import Tokens
from jaxllm.server import admin
from jaxllm.server.errors import HttpError, json_response
from jaxllm.server.exchange import Exchange, Lookup
from jaxllm.server.inference import Inference
from jaxllm.server.metrics import exposition
from jaxllm.server.service import Service


def build_app(llm: AsyncLLM, service: Service, *, enable_admin_routes: bool) -> FastAPI:
    app, engine = FastAPI(openapi_url=None, redirect_slashes=False), llm._engine
    names, tokens = service.translator.names, Tokens(engine, service.translator)

    def add(url: str, exchange: Callable[[], Exchange], method: str = "POST") -> None:
        async def route(request: Request) -> Response:
            return exchange()

        app.add_route(url, route, methods=[method])

    for url in *INPUTS, *ALIASES:
        add(url, functools.partial(Inference, service, ALIASES.get(url, url)))
    add("/tokenize", lambda: Lookup(service, tokens.tokenize, "prompt"))
    add("/detokenize", lambda: Lookup(service, tokens.detokenize, "tokens"))
    for url, method in admin.METHODS.items() if enable_admin_routes else ():
        add(url, functools.partial(admin.Admin, service, llm, url), method)

    common = {"object": "model", "created": int(time.time()), "owned_by": "jaxllm"}
    common["max_model_len"] = engine.model_config.max_model_len

    def card(name: str) -> Json:
        return {"id": name, **common, "parent": None if name in names else names[0]}

    @app.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": list(map(card, service.names))})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        is_known = name in service.names
        return json_response(card(name)) if is_known else service.no_model(name).response()

    @app.get("/version")
    async def version() -> Response:
        return json_response({"version": __version__})

    @app.get("/health")
    async def health() -> Response:
        return Response(status_code=503 if engine.closed else 200)

    @app.get("/metrics")
    async def metrics() -> Response:
        found = await service.pump.call(engine.get_metrics)
        return Response(exposition(found, names[0]), media_type=CONTENT_TYPE_LATEST)

    @app.exception_handler(HTTPException)
    async def unknown(request: Request, error: HTTPException) -> Response:
        advice = _advice(request.scope["path"], enable_admin_routes)
        return HttpError(error.status_code, f"{error.detail}. {advice}").response()

    return app


def _advice(path: str, has_admin_routes: bool) -> str:
    """Says what to do about a path that no route answers, or not with that method."""
    if path.startswith((f"{RESPONSES}/", "/v1/conversations")):
        return f"This server stores nothing, so it has only POST {RESPONSES}."
    if path in admin.METHODS:
        needs = "This route needs --enable-admin-routes and an API key."
        return f"Use {admin.METHODS[path]}." if has_admin_routes else needs
    posts = ", ".join([*INPUTS, "/tokenize", "/detokenize"])
    return f"The routes are POST {posts}, and GET /v1/models, /version, /health and /metrics."
