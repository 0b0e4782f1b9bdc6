"""HTTP to a model's servers. It waits out their outages, and keeps their keys out of all that it returns."""

import asyncio
import os
import random
import re
import time
import urllib.request
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from email.utils import parsedate_to_datetime
from functools import cached_property, partial
from typing import Annotated, Any, NamedTuple

import aiohttp
import msgspec
from pydantic import AfterValidator
from yarl import URL

from mhrl.errors import HostError, InfraError, InputError, Paused

_PASSING = (404, 408, 409, 425, 429)
"""With every 5xx. vLLM answers 404 while a model registers."""
_RATE_LIMIT = re.compile(rb'"(rate_limit_exceeded|insufficient_quota)"')
_CALL = aiohttp.ClientTimeout(sock_connect=30, sock_read=3600)
_LISTING = aiohttp.ClientTimeout(total=10)
_LONGEST_PAUSE_S = 30
_FIRST_CONTACT_S = 15
"""How long an address or a model's name that has never answered is tried. It is most likely mistyped."""


def _address(text: str) -> str:
    url = URL(text.strip())
    if url.user or url.password or any(re.search("key|token|secret", name, re.I) for name in url.query):
        raise ValueError("the URL holds a secret. Put it in a variable, and name that as the key's.")
    if url.scheme not in ("http", "https") or not url.host:
        raise ValueError(f"{text!r} should be a URL such as http://127.0.0.1:8000/v1.")
    path = url.path.rstrip("/").removesuffix("/chat/completions") or "/v1"
    return str(url.with_path(path).with_query(url.query))


Address = Annotated[str, AfterValidator(_address)]
"""The base of an OpenAI-compatible API, also as typed without /v1 or with /chat/completions."""


def _variable(name: str) -> str:
    if not re.fullmatch(r"[A-Z_][A-Z0-9_]*", name):
        raise ValueError("should be the name of a variable, in capitals, and not the key itself.")
    return name


KeyVariable = Annotated[str, AfterValidator(_variable)]


def read_key(variable: str | None) -> str:
    key = os.environ.get(variable or "", "").strip()
    if variable and not key:
        raise InputError(f"The variable {variable}, which should hold a server's key, is not set.")
    if not (key.isascii() and key.isprintable()):
        raise InputError(f"The variable {variable} holds characters that no key has.")
    return key


class Refused(Exception):
    """The server will not take this request, however often it is sent."""


class Garbled(Exception):
    """A reply with status 200 that is no completion."""


class Answer(NamedTuple):
    status: int
    headers: Mapping[str, str]
    body: bytes


Send = Callable[[], Awaitable[Answer]]


@dataclass(eq=False)
class Server:
    url: str
    model: str
    key: str = field(default="", repr=False)
    revive: Callable[[], None] = lambda: None
    """Called after each failure, in case the server is ours and has died."""
    episodes: int = 0
    failed_at: float = float("-inf")

    @cached_property
    def _options(self) -> dict[str, Any]:
        """A redirect could carry the request, and a proxy a local server's key, to another host."""
        url = URL(self.url)
        direct = url.host in ("localhost", "127.0.0.1", "::1") or urllib.request.proxy_bypass(url.host or "")
        headers = {"Content-Type": "application/json"}
        return {
            "headers": headers | ({"Authorization": f"Bearer {self.key}"} if self.key else {}),
            "proxy": None if direct else urllib.request.getproxies().get(url.scheme),
            "allow_redirects": False,
        }

    @cached_property
    def _chat_url(self) -> URL:
        return self._at("chat/completions")

    def _at(self, path: str) -> URL:
        return (URL(self.url) / path).with_query(URL(self.url).query)

    async def post(self, http: aiohttp.ClientSession, fields: Mapping[str, Any]) -> Answer:
        body = msgspec.json.encode({**fields, "model": self.model})
        async with http.post(self._chat_url, data=body, timeout=_CALL, **self._options) as reply:
            answer = await reply.read()
        # A short key is a stand-in such as EMPTY, which a model may well write by itself.
        if len(self.key) >= (16 if reply.status == 200 else 8):
            answer = answer.replace(self.key.encode(), b"[key]")
        return Answer(reply.status, reply.headers, answer)

    async def listing(self) -> list[dict[str, Any]]:
        """What /models says, which is nothing if the server is down or has no such list."""
        listing = await self._get("models", _Listing)
        return listing.data if listing else []

    async def version(self) -> str:
        """vLLM gives its own beside /v1."""
        release = await self._get("../version", _Release)
        return release.version if release else "unknown"

    async def _get[T](self, path: str, kind: type[T]) -> T | None:
        with suppress(aiohttp.ClientError, TimeoutError, msgspec.MsgspecError):
            async with aiohttp.ClientSession(timeout=_LISTING) as http:
                reply = await http.get(self._at(path), **self._options)
                return msgspec.json.decode(await reply.read(), type=kind)
        return None


class _Release(msgspec.Struct):
    version: str


class _Listing(msgspec.Struct):
    data: list[dict[str, Any]]


@dataclass
class Replicas:
    """The servers of one model."""

    servers: list[Server]
    patience_s: float
    """How long an outage is waited out."""
    answered: bool = False
    down_since: float | None = None
    quiet_until: float = 0.0

    @asynccontextmanager
    async def connect(self) -> AsyncIterator[Connection]:
        """One episode's connection, which stays with one server while that answers."""
        async with aiohttp.ClientSession(cookie_jar=aiohttp.DummyCookieJar()) as http:
            connection = Connection(self, http)
            try:
                yield connection
            finally:
                connection.server.episodes -= 1

    def take(self) -> Server:
        """The least busy of the servers that have not failed lately, or else the one that failed first."""
        lately = time.monotonic() - _LONGEST_PAUSE_S
        server = min(self.servers, key=lambda server: (max(server.failed_at, lately), server.episodes))
        server.episodes += 1
        return server


class Connection:
    def __init__(self, replicas: Replicas, http: aiohttp.ClientSession) -> None:
        self._replicas, self._http, self.server = replicas, http, replicas.take()

    async def post[T](
        self,
        fields: Mapping[str, Any],
        read: Callable[[int, bytes], T | None],
        meter: Callable[[Send], Awaitable[Answer]] = lambda send: send(),
    ) -> T:
        """`read` gets each status and body, and gives None for a failure. Each try passes through `meter`."""
        replicas, failing_since, pause = self._replicas, None, 0.25
        while True:
            while (quiet := replicas.quiet_until - time.monotonic()) > 0:
                await asyncio.sleep(quiet)
            status = 0
            try:
                status, headers, body = await meter(partial(self.server.post, self._http, fields))
                if (result := read(status, body)) is not None:
                    replicas.answered, replicas.down_since = True, None
                    return result
                cause = self._judge(status, headers, body)
            except (aiohttp.ClientError, TimeoutError, Garbled) as error:
                cause = f"{type(error).__name__}: {error}"
            now = time.monotonic()
            replicas.down_since = replicas.down_since or now
            # A rate limit may turn one call away many times while others pass.
            failing_since = now if status == 429 else failing_since or now
            unknown = not replicas.answered and status in (0, 200, 404)
            patience = min(replicas.patience_s, _FIRST_CONTACT_S) if unknown else replicas.patience_s
            if now - min(failing_since, replicas.down_since) >= patience:
                raise InfraError(f"{self.server.model} at {self.server.url} does not answer. {cause}")
            await asyncio.sleep(pause * random.uniform(0.5, 1))
            if pause > 0.25 and status != 429:
                self._move()
            pause = min(2 * pause, _LONGEST_PAUSE_S, patience / 4)

    def _judge(self, status: int, headers: Mapping[str, str], body: bytes) -> str:
        """The cause of a failure that may pass. Any other is raised."""
        cause = f"HTTP {status}: {' '.join(body[:2000].decode(errors='replace').split())}"
        if status in (401, 402) or status < 400:
            raise HostError(f"{self.server.url} turns mhrl away. Check the URL and the key. {cause}")
        limited = "Retry-After" in headers or _RATE_LIMIT.search(body)
        if status < 500 and status not in _PASSING and not limited:
            raise Refused(cause)
        if (seconds := retry_after(headers)) > max(self._replicas.patience_s, 120):
            raise Paused(
                f"{self.server.url} asks for a wait of {seconds:.0f} s. Run this again then. {cause}"
            )
        if seconds:
            self._replicas.quiet_until = max(self._replicas.quiet_until, time.monotonic() + seconds)
        return cause

    def _move(self) -> None:
        self.server.failed_at = time.monotonic()
        self.server.revive()
        self.server.episodes -= 1
        self.server = self._replicas.take()


def retry_after(headers: Mapping[str, str]) -> float:
    """Seconds, from either form of the header. 0 if there is none."""
    text = headers.get("Retry-After", "").strip()
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", text):
        return float(text)
    try:
        return max(0.0, parsedate_to_datetime(text).timestamp() - time.time())
    except ValueError, OverflowError:
        return 0.0
