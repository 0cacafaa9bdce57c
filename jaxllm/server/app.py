"""Defines the server's routes."""

import time
from collections.abc import Awaitable, Callable

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException

from jaxllm.engine.llm_engine import LLMEngine
from jaxllm.entrypoints.openai.bodies import INPUTS
from jaxllm.server.errors import HttpError, json_response
from jaxllm.server.exchange import Exchange
from jaxllm.server.metrics import exposition
from jaxllm.server.service import Service


def build_app(engine: LLMEngine, service: Service) -> FastAPI:
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    names = service.translator.names

    def route(url: str) -> Callable[[Request], Awaitable[Response]]:
        async def exchange(request: Request) -> Response:
            return Exchange(service, url)

        return exchange

    for url in INPUTS:
        app.add_route(url, route(url), methods=["POST"])

    common = {"object": "model", "created": int(time.time()), "owned_by": "jaxllm"}
    common["max_model_len"] = engine.model_config.max_model_len
    parents = dict.fromkeys(names) | dict.fromkeys(service.adapters, names[0])
    cards = {name: {"id": name, **common, "parent": parent} for name, parent in parents.items()}

    @app.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": list(cards.values())})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        return json_response(cards[name]) if name in cards else service.no_model(name).response()

    @app.get("/health")
    async def health() -> Response:
        return Response(status_code=503 if engine.closed else 200)

    @app.get("/metrics")
    async def metrics() -> Response:
        found = await service.pump.call(engine.get_metrics)
        return Response(exposition(found, names[0]), media_type=CONTENT_TYPE_LATEST)

    @app.exception_handler(HTTPException)
    async def unknown(request: Request, error: HTTPException) -> Response:
        routes = f"POST {', '.join(INPUTS)}, and GET /v1/models, /health and /metrics"
        return HttpError(error.status_code, f"{error.detail}. The routes are {routes}.").response()

    return app
