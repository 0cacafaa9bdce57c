"""Sends many requests to a server on this machine at once, and spends little time doing so."""

import asyncio
import json
import time
from typing import Any

from benchmarks import race


async def post(
    port: int, path: str, body: bytes, *, leave_after: int | None = None, key: str = "none"
) -> bytes:
    """Returns the raw response, or leaves once it has read `leave_after` bytes."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    head = f"POST {path} HTTP/1.0\r\n"  # So nothing is chunked.
    head += f"Authorization: Bearer {key}\r\nContent-Length: {len(body)}\r\n\r\n"
    writer.write(head.encode() + body)
    try:
        await writer.drain()
        return await reader.read(-1 if leave_after is None else leave_after)
    finally:
        writer.close()


def status_and_objects(response: bytes) -> tuple[int, list[Any]]:
    """Returns a response's status, and its JSON body or each of its events."""
    head, _, body = response.partition(b"\r\n\r\n")
    lines = (line.strip().removeprefix(b"data: ") for line in body.splitlines())
    return int(head.split()[1]), [json.loads(line) for line in lines if line.startswith(b"{")]


def streaming_rate(port: int, job: race.Job) -> float:
    """Streams each request on a connection of its own. Returns the output tokens a second."""
    options = {"temperature": race.TEMPERATURE, "ignore_eos": True, "stream": True}
    usage = {"stream_options": {"include_usage": True}}
    bodies = [json.dumps({"prompt": ids, "max_tokens": n, **options, **usage}) for ids, n in job]

    async def send_all() -> list[bytes]:
        return await asyncio.gather(*(post(port, "/v1/completions", b.encode()) for b in bodies))

    begun = time.perf_counter()
    responses = asyncio.run(send_all())
    seconds = time.perf_counter() - begun
    counts = [status_and_objects(each)[1][-1]["usage"]["completion_tokens"] for each in responses]
    if counts != [n for _, n in job]:
        raise SystemExit("the server did not generate the requested number of tokens")
    return float(sum(counts) / seconds)
