"""Starts and stops the server: in the background of a program, or as a command."""

import dataclasses
import gc
import ipaddress
import logging
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterable, Sequence
from typing import Self

import uvicorn

from jaxllm._utils.checks import as_list, check_integer, check_switch
from jaxllm._utils.request_limits import SERVER_BODY_BYTES, SERVER_PENDING
from jaxllm.async_llm import AsyncLLM
from jaxllm.engine.arg_utils import EngineArgs
from jaxllm.engine.llm_engine import LLMEngine
from jaxllm.entrypoints.openai.scores import OpenAiScores
from jaxllm.entrypoints.translator import Translator
from jaxllm.errors import invalid
from jaxllm.llm import LLM
from jaxllm.lora.request import LoRARequest
from jaxllm.server.adapters import ServedAdapters
from jaxllm.server.app import build_app
from jaxllm.server.connections import Connection, Uvicorn
from jaxllm.server.guards import Guard, name_in
from jaxllm.server.service import Service

logger = logging.getLogger(__name__)


@dataclasses.dataclass
class Settings:
    """Holds the server's own settings. The keywords of `serve` describe them."""

    host: str
    port: int
    api_key: str | Sequence[str] | None = dataclasses.field(repr=False)
    adapters: Iterable[LoRARequest]
    max_body_bytes: int
    max_pending: int
    allowed_hosts: Sequence[str] = ()
    enable_admin_routes: bool = False

    def __post_init__(self) -> None:
        check_integer("port", self.port, 0, 65535)
        check_integer("max_body_bytes", self.max_body_bytes, 1)
        check_integer("max_pending", self.max_pending, 1)
        given = os.environ.get("VLLM_API_KEY") or None if self.api_key is None else self.api_key
        self.keys = as_list("api_key", [given] if isinstance(given, str) else given)
        if given is not None and not (self.keys and all(map(_is_key, self.keys))):
            raise invalid("api_key", "…", "be text with no white space at its ends, and not empty")
        check_switch("enable_admin_routes", self.enable_admin_routes)
        if self.enable_admin_routes and not self.keys:
            rule = "be set with enable_admin_routes, whose routes read files and stop the engine"
            raise invalid("api_key", None, rule)
        hosts = self.allowed_hosts
        self.allowed_hosts = as_list("allowed_hosts", [hosts] if isinstance(hosts, str) else hosts)
        if not all(isinstance(each, str) and name_in(each) for each in self.allowed_hosts):
            raise invalid("allowed_hosts", hosts, "be names of hosts, such as 'llm.example.org'")
        self.adapters = as_list("adapters", self.adapters)
        if not all(isinstance(each, LoRARequest) for each in self.adapters):
            raise invalid("adapters", self.adapters, "be a list of LoRARequest")

    def bind(self) -> socket.socket:
        """Takes the address, and leaves it refusing connections until the server has started."""
        listener = socket.socket(socket.AF_INET6 if ":" in self.host else socket.AF_INET)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        try:
            listener.bind((self.host, self.port))
        except OSError as error:
            listener.close()
            problem = f"Cannot listen on {self.host!r}, port {self.port} ({error.strerror})"
            raise OSError(f"{problem}. Choose another host or port.") from None
        if not (self.keys or ipaddress.ip_address(listener.getsockname()[0]).is_loopback):
            logger.warning(
                "Anyone who can reach %r can use this server. Set an API key.", self.host
            )
        return listener


def _is_key(key: object) -> bool:
    return isinstance(key, str) and bool(key) and key == key.strip()


def _url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _build(llm: AsyncLLM, settings: Settings) -> uvicorn.Server:
    engine, translator = llm._engine, Translator(llm._engine, {})
    engine.check_health()
    adapters = ServedAdapters(engine, translator.names, [*settings.adapters])
    engine.enable_log_stats()
    limits = engine.model_config, settings.max_body_bytes, settings.max_pending
    scores, experts = OpenAiScores(engine.tokenizer), engine.routed_experts_a_token
    service = Service(llm._pump, translator, scores, adapters, *limits, experts)
    routes = build_app(llm, service, enable_admin_routes=settings.enable_admin_routes)
    app = Guard(routes, settings.keys, settings.host, settings.allowed_hosts)
    options = {"log_config": None, "access_log": False, "lifespan": "off", "ws": "none"}
    config = uvicorn.Config(app, http=Connection, timeout_keep_alive=60, **options)  # type: ignore[arg-type]
    return Uvicorn(config, engine.is_sleeping)


class Server:
    """A server on a thread of its own, which `serve` has started. It runs until `close`."""

    def __init__(self, llm: AsyncLLM, settings: Settings) -> None:
        self._server = server = _build(llm, settings)
        listener = settings.bind()
        self.url = _url(listener)  # OpenAI's clients take this, with "/v1" after it.

        def run() -> None:
            try:
                server.run([listener])
            finally:
                llm.shutdown()

        self._thread = threading.Thread(target=run, name="jaxllm-server", daemon=True)
        self._thread.start()
        while not server.started:
            if not self._thread.is_alive():
                raise OSError(f"The server could not start at {self.url}. Choose another port.")
            time.sleep(0.01)

    def close(self) -> None:
        """Takes no more requests, and waits for those that run. The engine stays open.

        Ctrl-C during the wait aborts them, as does an engine that is asleep.
        """
        self._server.should_exit = True
        try:
            while self._thread.is_alive():
                self._thread.join(0.1)
        finally:
            self._server.force_exit = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Server({self.url!r})"


def serve(
    llm: LLM | LLMEngine | AsyncLLM,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    api_key: str | Sequence[str] | None = None,
    adapters: Iterable[LoRARequest] = (),
    max_body_bytes: int = SERVER_BODY_BYTES,
    max_pending: int = SERVER_PENDING,
    allowed_hosts: Sequence[str] = (),
    enable_admin_routes: bool = False,
) -> Server:
    """Serves an engine that is loaded, in the background. The caller can go on using it.

    Port 0 takes any that is free. A request picks one of the `adapters` by its name. Without a
    key, `allowed_hosts` are the other names that a request may have as its `Host` or `Origin`.
    `enable_admin_routes` lets whoever has a key load adapters and put the engine to sleep.
    """
    limits = max_body_bytes, max_pending
    settings = Settings(host, port, api_key, adapters, *limits, allowed_hosts, enable_admin_routes)
    return Server(AsyncLLM(llm._engine if isinstance(llm, AsyncLLM) else llm), settings)


def run_command(args: EngineArgs, settings: Settings, *, quiet: bool) -> None:
    """Loads a model and serves it. SIGTERM or Ctrl-C lets the running requests finish."""
    with settings.bind() as listener:  # A port in use fails before the model loads.
        llm = AsyncLLM(args)
        server = _build(llm, settings)
        # uvicorn passes the signal on once it has stopped, which would give a failing status.
        signal.signal(signal.SIGTERM, lambda *_: setattr(server, "should_exit", True))
        listener.listen()
        gc.freeze()  # A search of all that the imports made would hold up every client.
        gc.set_threshold(100_000)  # So would the searches that a large body sets off by default.
        if not quiet:
            print(f"Serving at {_url(listener)}", file=sys.stderr, flush=True)
        try:
            server.run([listener])
        finally:
            llm.shutdown()
