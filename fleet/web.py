"""Serve an app on loopback or, with a token, on any other address."""

import hmac
import ipaddress
import os
import socket
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any

from fleet.errors import ConfigError

if TYPE_CHECKING:
    from fastapi import FastAPI

LOOPBACK = "127.0.0.1"
TOKEN = "FLEET_TOKEN"
SHORTEST_TOKEN = 16


def listen(host: str, port: int, *, or_any: bool = False) -> socket.socket:
    token = os.environ.get(TOKEN, "")
    if not _is_loopback(host) and not (len(token) >= SHORTEST_TOKEN and token.isascii()):
        raise ConfigError(
            f"--host: {host} is not loopback, so set {TOKEN} to a secret "
            f"of at least {SHORTEST_TOKEN} ASCII characters"
        )
    try:
        return socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except OSError as error:
        if or_any and port:
            return listen(host, 0)
        raise ConfigError(f"cannot listen on {host}, port {port}: {error.strerror}") from None


def address(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    query = "" if _is_loopback(host) else f"/?token=${TOKEN}"
    return f"http://{f'[{host}]' if ':' in host else host}:{port}{query}"


def serve(app: "FastAPI", listener: socket.socket) -> None:
    import uvicorn

    guard(app, None if _is_loopback(listener.getsockname()[0]) else os.environ[TOKEN])
    config = uvicorn.Config(app, log_level="warning", ws="none", timeout_graceful_shutdown=5)
    uvicorn.Server(config).run([listener])


def guard(app: "FastAPI", token: str | None) -> None:
    """A browser gives the token once, in the address, and a cookie from then on."""
    from fastapi import Request, Response
    from fastapi.responses import JSONResponse, RedirectResponse

    def is_token(given: str) -> bool:
        return hmac.compare_digest(given.encode(errors="replace"), str(token).encode())

    @app.middleware("http")
    async def check(request: Request, proceed: Callable[[Request], Awaitable[Any]]) -> Response:
        cookie = f"fleet-{request.scope['server'][1]}"  # a host's ports share their cookies
        bearer = request.headers.get("authorization", "").removeprefix("Bearer ")
        if token is None:
            # Another site's page can reach loopback through a name of its own.
            if not _is_loopback(request.url.hostname or ""):
                return JSONResponse({"detail": "address this server as localhost"}, 403)
            if request.method != "GET" and "origin" in request.headers:  # or post to it blindly
                return JSONResponse({"detail": "web pages may not post to this server"}, 403)
        elif is_token(request.query_params.get("token", "")):
            if request.url.path == "/":
                (response := RedirectResponse(".")).set_cookie(cookie, token, httponly=True)
                return response
        elif not (is_token(bearer) or is_token(request.cookies.get(cookie, ""))):
            return JSONResponse(
                {"detail": "add ?token=... to the address, or send it as a bearer"}, 401
            )
        answer: Response = await proceed(request)
        answer.headers["X-Content-Type-Options"] = "nosniff"
        return answer


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
