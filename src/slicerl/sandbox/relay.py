"""Passes HTTP requests from a sandbox to a port on the worker's loopback, under some paths only.

All episodes of a worker share one port, so a plain tunnel would lead to all of them. A connection
carries one request, which is parsed and written anew, so no second one can hide within it.
"""

import asyncio
import contextlib
import re
import socket
from collections.abc import Collection

import h11

_MOST_CONNECTIONS = 128
_CHUNK_BYTES = 2**16
_PLAIN_PATH = re.compile(rb"(/[\w:@~-][\w:@~.-]*)*/?")
"""It has no `..` and no escapes, so every server reads it alike."""
_REFUSAL = b"HTTP/1.1 403 Forbidden\r\nContent-Length: 0\r\nConnection: close\r\n\r\n"


async def relay(listener: socket.socket, port: int, paths: Collection[str]) -> None:
    """Serves a socket that listens inside a sandbox, until it is cancelled. `paths` may grow."""
    places = asyncio.Semaphore(_MOST_CONNECTIONS)
    async with asyncio.TaskGroup() as connections:
        while await places.acquire():
            try:
                client, _ = await asyncio.get_running_loop().sock_accept(listener)
            except ConnectionError:
                places.release()
                continue
            served = connections.create_task(_serve(client, port, paths))
            served.add_done_callback(lambda _: places.release())


async def _serve(client: socket.socket, port: int, paths: Collection[str]) -> None:
    with contextlib.suppress(OSError, h11.ProtocolError), client, socket.socket() as server:
        loop = asyncio.get_running_loop()
        incoming = h11.Connection(h11.SERVER)
        request = await _next_event(incoming, client)
        if not isinstance(request, h11.Request) or not _is_allowed(request.target, paths):
            return await loop.sock_sendall(client, _REFUSAL)
        server.setblocking(False)
        await loop.sock_connect(server, ("127.0.0.1", port))
        tasks = [
            asyncio.create_task(_pass_request(request, incoming, client, server)),
            asyncio.create_task(_pass_response(server, client)),
        ]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)


def _is_allowed(target: bytes, paths: Collection[str]) -> bool:
    path = target.partition(b"?")[0]
    prefixes = tuple(f"{allowed.rstrip('/')}/".encode() for allowed in paths)
    return bool(_PLAIN_PATH.fullmatch(path)) and (path + b"/").startswith(prefixes)


async def _next_event(incoming: h11.Connection, client: socket.socket) -> object:
    while (event := incoming.next_event()) is h11.NEED_DATA:
        incoming.receive_data(await asyncio.get_running_loop().sock_recv(client, _CHUNK_BYTES))
    return event


async def _pass_request(
    request: h11.Request, incoming: h11.Connection, client: socket.socket, server: socket.socket
) -> None:
    """Passes the request on, and returns once the client hangs up, which cancels its sampling."""
    loop = asyncio.get_running_loop()
    dropped = {b"connection", b"upgrade"}
    if b"transfer-encoding" in dict(request.headers):
        dropped.add(b"content-length")
    headers = [header for header in request.headers if header[0] not in dropped]
    headers.append((b"connection", b"close"))
    outgoing = h11.Connection(h11.CLIENT)
    event: object = h11.Request(method=request.method, target=request.target, headers=headers)
    with contextlib.suppress(ConnectionError):  # The server may refuse it before it is whole.
        while isinstance(event, h11.Request | h11.Data):
            await loop.sock_sendall(server, outgoing.send(event))
            event = await _next_event(incoming, client)
        await loop.sock_sendall(server, outgoing.send(h11.EndOfMessage()))
    while await loop.sock_recv(client, _CHUNK_BYTES):
        await asyncio.sleep(0)


async def _pass_response(server: socket.socket, client: socket.socket) -> None:
    loop = asyncio.get_running_loop()
    while data := await loop.sock_recv(server, _CHUNK_BYTES):
        await loop.sock_sendall(client, data)
