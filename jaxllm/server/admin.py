"""Answers vLLM's routes that change the engine. They exist only with `enable_admin_routes`."""

import contextlib
from collections.abc import Collection, Mapping
from typing import Any

from fastapi import Request, Response
from fastapi.responses import PlainTextResponse
from starlette.types import Send

from jaxllm._utils.checks import check_switch
from jaxllm.async_llm import AsyncLLM
from jaxllm.entrypoints.asks import given
from jaxllm.errors import invalid, shown, unsupported
from jaxllm.server.errors import json_response
from jaxllm.server.exchange import Exchange
from jaxllm.server.service import Service

_LOAD, _UNLOAD = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"
METHODS = {_LOAD: "POST", _UNLOAD: "POST", "/sleep": "POST", "/wake_up": "POST"}
METHODS |= {"/is_sleeping": "GET"}
_LONGEST = {"lora_name": 256, "lora_path": 4096, "base_model_name": 4096}


class Admin(Exchange):
    """Carries out one command. Adapters are named in the body, and the rest is in the query."""

    def __init__(self, service: Service, llm: AsyncLLM, url: str) -> None:
        super().__init__(service)
        self._llm, self._url = llm, url

    def admitted(self) -> contextlib.AbstractContextManager[None]:
        """Takes no place in the queue, which a sleeping engine may have filled."""
        return contextlib.nullcontext()

    async def answer(self, data: bytearray, request: Request, send: Send) -> Response:
        fields, query = await self.read(data or bytearray(b"{}"), given), request.query_params
        if self._url in (_LOAD, _UNLOAD):
            return await self._change_adapters(fields)
        _refuse_others(fields, (), "This route takes its options in the query.")
        if self._url == "/is_sleeping":
            return json_response({"is_sleeping": await self._llm.is_sleeping()})
        if self._url == "/wake_up":
            _refuse_others(query, ["tags"])
            await self._llm.wake_up(query.getlist("tags") or None)
            return Response()
        _refuse_others(query, ["level", "mode"])
        if (level := query.get("level", "1")) not in ("0", "1"):
            rule = "be 0 or 1, as level 2 drops the weights and no route could give them back"
            raise invalid("level", level, rule)
        await self._llm.sleep(int(level), query.get("mode", "abort"))
        return Response()

    async def _change_adapters(self, fields: Mapping[str, Any]) -> Response:
        adapters, name = self.service.adapters, _text(fields, "lora_name")
        if self._url == _UNLOAD:
            _refuse_others(fields, ["lora_name", "lora_int_id"])  # As in vLLM, the name decides.
            await self.service.aside(adapters.unload, name)
            return PlainTextResponse(f"Success: the adapter {shown(name, 300)} was removed.")
        _refuse_others(fields, [*_LONGEST, "load_inplace"])
        check_switch("load_inplace", replaces := fields.get("load_inplace", False))
        base = _text(fields, "base_model_name") if "base_model_name" in fields else None
        await self.service.aside(adapters.load, name, _text(fields, "lora_path"), base, replaces)
        return PlainTextResponse(f"Success: the adapter {shown(name, 300)} was added.")


def _text(fields: Mapping[str, Any], key: str) -> str:
    text, most = fields.get(key), _LONGEST[key]
    if not (isinstance(text, str) and 0 < len(text) <= most and text.isprintable()):
        raise invalid(key, text, f"be a text of 1 to {most} printable characters")
    return text


def _refuse_others(
    fields: Mapping[str, Any], known: Collection[str], way_out: str = "Check its spelling."
) -> None:
    for key in sorted(fields.keys() - {*known}):
        raise unsupported(key, fields[key], way_out)
