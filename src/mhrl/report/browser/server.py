"""The browser's server. It listens on loopback, answers only to loopback's names, and changes nothing."""

import asyncio
import errno
import socket
from collections.abc import Callable
from contextlib import suppress
from importlib.resources import files
from pathlib import Path

from aiohttp import web
from aiohttp.typedefs import Handler

from mhrl.errors import InputError, MhrlError
from mhrl.loop import block_on
from mhrl.report.browser.markup import render
from mhrl.report.browser.pages import Pages, Query

_ADDRESS = "127.0.0.1"
_HOSTS = (_ADDRESS, "localhost", "[::1]")
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; style-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


def serve(folder: Path, port: int, ready: Callable[[str], None]) -> None:
    """Serve until Ctrl-C. Port 0 takes any free one. `ready` is given the address once it answers."""
    if not 0 <= port <= 65_535:
        raise InputError(f"--port must be from 0 to 65535, and not {port}.")
    with suppress(KeyboardInterrupt):
        app = make_app(folder)
        try:
            listener = socket.create_server((_ADDRESS, port))
        except OSError as error:
            problem = "is taken" if error.errno == errno.EADDRINUSE else f"cannot be used ({error.strerror})"
            raise InputError(f"Port {port} {problem}. Name another with --port, or 0 for any.") from error
        with listener:
            block_on(_listen(app, listener, ready))


async def _listen(app: web.Application, listener: socket.socket, ready: Callable[[str], None]) -> None:
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1)
    await runner.setup()
    try:
        await web.SockSite(runner, listener).start()
        # It may open a browser, and wait for that to load the page.
        await asyncio.to_thread(ready, f"http://{_ADDRESS}:{listener.getsockname()[1]}/")
        await asyncio.Event().wait()
    finally:
        await runner.cleanup()


def make_app(folder: Path) -> web.Application:
    pages, style = Pages(folder), files(__package__).joinpath("style.css").read_bytes()
    routes: dict[str, tuple[str, Callable[[Query], bytes]]] = {
        "/": ("text/html", pages.matrix),
        "/episodes": ("text/html", pages.episodes),
        "/episode": ("text/html", pages.episode),
        "/call": ("text/html", pages.call),
        "/text": ("text/plain", pages.text),
        "/style.css": ("text/css", lambda query: style),
    }

    async def answer(request: web.Request) -> web.Response:
        try:
            if request.path not in routes:
                raise InputError("There is no such page.")
            status, (kind, page) = 200, routes[request.path]
            body = page(request.query)
        except MhrlError as error:
            status, kind = 404 if isinstance(error, InputError) else 500, "text/html"
            body = render("error", name=pages.name, message=str(error))
        return web.Response(body=body, status=status, content_type=kind, charset="utf-8", headers=_HEADERS)

    app = web.Application(middlewares=[_loopback_only])
    app.router.add_get("/{path:.*}", answer)
    return app


@web.middleware
async def _loopback_only(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Another site could point its own name here, and read the run. The port is free, for SSH tunnels."""
    host = request.headers.get("Host", "").lower()
    name, _, port = host.rpartition(":")
    if (name if port.isdecimal() else host) not in _HOSTS:
        raise web.HTTPForbidden(text="Open this page as localhost or 127.0.0.1.")
    return await handler(request)
