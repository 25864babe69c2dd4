"""Serve an app on loopback, or on any address with a token. A token that is set is required."""

import hmac
import ipaddress
import os
import socket
from typing import TYPE_CHECKING

from fleet.config.environment import TOKEN
from fleet.errors import ConfigError

if TYPE_CHECKING:
    from fastapi import FastAPI
    from starlette.types import ASGIApp, Message, Receive, Scope, Send

SHORTEST_TOKEN = 16
NO_SNIFFING = b"x-content-type-options", b"nosniff"


def listen(host: str, port: int, *, or_any: bool = False) -> socket.socket:
    token = os.environ.get(TOKEN, "")
    if not (token.isascii() and token.isprintable() and token == token.strip()):
        raise ConfigError(f"{TOKEN}: must be printable ASCII, with no space at either end")
    if not _is_loopback(host) and len(token) < SHORTEST_TOKEN:
        raise ConfigError(
            f"--host: {host} is not loopback, so set {TOKEN} to a secret "
            f"of at least {SHORTEST_TOKEN} ASCII characters"
        )
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family)
    except OSError as error:
        if or_any and port:
            return listen(host, 0)
        raise ConfigError(f"cannot listen on {host}, port {port}: {error.strerror}") from None


def address(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    query = f"/?token=${TOKEN}" if os.environ.get(TOKEN) else ""
    return f"http://{f'[{host}]' if ':' in host else host}:{port}{query}"


def serve(app: "FastAPI", listener: socket.socket) -> None:
    """An app may keep an asyncio.Event as `state.stopping`, to end its requests at a signal."""
    import uvicorn

    class Server(uvicorn.Server):
        async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
            if stopping := getattr(app.state, "stopping", None):
                stopping.set()
            await super().shutdown(sockets)

    guard(app, os.environ.get(TOKEN) or None)
    config = uvicorn.Config(app, log_level="warning", ws="none", timeout_graceful_shutdown=5)
    Server(config).run([listener])


def guard(app: "FastAPI", token: str | None) -> None:
    """A browser gives the token once, in the address, and a cookie from then on.

    Browsers send a cookie to every port of the host, which other users may own. So the cookie is
    not the token, and is only good for reading from this port.
    """
    from fastapi import Request, Response
    from fastapi.responses import JSONResponse, RedirectResponse

    def same(given: str, secret: str) -> bool:
        return hmac.compare_digest(given.encode(errors="replace"), secret.encode())

    def answer_to(request: Request) -> Response | None:
        """None if the request may go on to the app."""
        if token is None:
            # Another site's page can reach loopback through a name of its own.
            if not _is_loopback(request.url.hostname or ""):
                return JSONResponse({"detail": "address this server as localhost"}, 403)
            if request.method != "GET" and "origin" in request.headers:  # or post to it blindly
                return JSONResponse({"detail": "web pages may not post to this server"}, 403)
            return None
        cookie = f"fleet-{request.scope['server'][1]}"
        proof = hmac.new(token.encode(), cookie.encode(), "sha256").hexdigest()
        bearer = request.headers.get("authorization", "").removeprefix("Bearer ")
        reading = request.method == "GET" and same(request.cookies.get(cookie, ""), proof)
        if same(request.query_params.get("token", ""), token):
            if request.url.path == "/":
                (response := RedirectResponse(".")).set_cookie(cookie, proof, httponly=True)
                return response
        elif not (reading or same(bearer, token)):
            detail = "add ?token=... to the address, or send it as a bearer"
            return JSONResponse({"detail": detail}, 401)
        return None

    def guarded(inner: "ASGIApp") -> "ASGIApp":
        """In plain ASGI, since `app.middleware` passes each event through tasks of its own."""

        async def respond(scope: "Scope", receive: "Receive", send: "Send") -> None:
            async def send_unsniffed(message: "Message") -> None:
                if message["type"] == "http.response.start":
                    message["headers"] = [*message["headers"], NO_SNIFFING]
                await send(message)

            answer = answer_to(Request(scope)) if scope["type"] == "http" else None
            await (answer or inner)(scope, receive, send_unsniffed)

        return respond

    app.add_middleware(guarded)


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
