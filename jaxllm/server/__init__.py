"""Serves OpenAI's protocol over HTTP. It needs the extra `serve`."""

try:
    import fastapi  # noqa: F401
    import prometheus_client  # noqa: F401
    import uvicorn  # noqa: F401
except ModuleNotFoundError as error:
    raise ImportError(f"The server needs {error.name}: pip install 'jaxllm[serve]'.") from error

from jaxllm.server.running import Server, serve

__all__ = ["Server", "serve"]
