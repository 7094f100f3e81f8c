"""Carries connections between a sandbox's loopback and the worker's.

All episodes of a worker share one port, so a plain tunnel out would lead to all of them. On the way
out, a connection therefore carries one HTTP request, and only to some paths. The request is parsed
and written anew, so that no second one can hide within it.
"""

import asyncio
import contextlib
import re
import socket
from collections.abc import Awaitable, Callable, Collection
from typing import Any

import h11

from slicerl.concurrency import until_done
from slicerl.sandbox.spec import SandboxError

_MOST_CONNECTIONS = 128
_CHUNK_BYTES = 2**16
_PLAIN_PATH = re.compile(rb"(/[\w:@~-][\w:@~.-]*)*/?")
"""It has no `..` and no escapes, so every server reads it alike."""
_REFUSAL = b"HTTP/1.1 403 Forbidden\r\nContent-Length: 0\r\nConnection: close\r\n\r\n"


async def accept_all(listener: socket.socket, handle: Callable[[socket.socket], Any]) -> None:
    """Has `handle` serve each connection, until it is cancelled."""
    places = asyncio.Semaphore(_MOST_CONNECTIONS)

    async def serve(client: socket.socket) -> None:
        with contextlib.suppress(OSError, SandboxError, h11.ProtocolError), client:
            await handle(client)
        places.release()

    async with asyncio.TaskGroup() as connections:
        while await places.acquire():
            client, _ = await asyncio.get_running_loop().sock_accept(listener)
            connections.create_task(serve(client))


async def pass_out(port: int, paths: Collection[str], client: socket.socket) -> None:
    """Passes a request from inside to that port of the worker, if it is within `paths`."""
    loop = asyncio.get_running_loop()
    incoming = h11.Connection(h11.SERVER)
    request = await _next_event(incoming, client)
    if not isinstance(request, h11.Request) or not _is_allowed(request.target, paths):
        await loop.sock_sendall(client, _REFUSAL)
        client.shutdown(socket.SHUT_WR)
        return await _drop_all(client)  # Closing on unread data would lose the refusal.
    with socket.socket() as server:
        server.setblocking(False)
        await loop.sock_connect(server, ("127.0.0.1", port))
        await until_done(_copy(server, client), _pass_request(request, incoming, client, server))


async def pass_in(
    port: int, inner_socket: Callable[[], Awaitable[socket.socket]], client: socket.socket
) -> None:
    """Joins a connection on the worker to that port inside."""
    with await inner_socket() as server:
        await asyncio.get_running_loop().sock_connect(server, ("127.0.0.1", port))
        await until_done(_copy(server, client), _copy(client, server))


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
    """Passes the request on, and raises once the client hangs up, which cancels its sampling."""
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
            await asyncio.sleep(0)
            event = await _next_event(incoming, client)
        await loop.sock_sendall(server, outgoing.send(h11.EndOfMessage()))
    await _drop_all(client)
    raise ConnectionResetError


async def _drop_all(client: socket.socket) -> None:
    while await asyncio.get_running_loop().sock_recv(client, _CHUNK_BYTES):
        await asyncio.sleep(0)


async def _copy(source: socket.socket, target: socket.socket) -> None:
    loop = asyncio.get_running_loop()
    while data := await loop.sock_recv(source, _CHUNK_BYTES):
        await loop.sock_sendall(target, data)
        await asyncio.sleep(0)  # Neither call waits while there is data and room.
    target.shutdown(socket.SHUT_WR)
