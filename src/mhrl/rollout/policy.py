"""Policies: a key for the ledger, and an engine that starts only when an episode is missing."""

from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    asynccontextmanager,
    contextmanager,
    nullcontext,
)
from dataclasses import dataclass
from typing import Literal

from mhrl.engines.budget import Budget
from mhrl.engines.endpoint import Endpoint, EndpointEngine, EndpointSettings
from mhrl.engines.engine import Engine
from mhrl.engines.http import Connection, Replicas
from mhrl.engines.settings import EngineSettings, Serving
from mhrl.engines.vllm import VllmEngine
from mhrl.engines.vllm_servers import vllm_servers
from mhrl.harnesses.harness import Harness
from mhrl.keys import content_key
from mhrl.loop import block_on
from mhrl.oracle.oracle import Admitted
from mhrl.rollout.reference import ReferenceEngine
from mhrl.weights import Weights
lazy from mhrl.engines.embedded import EmbeddedEngine
lazy from mhrl.engines.template import Template

EngineFor = Callable[[Harness, Admitted], AbstractAsyncContextManager[Engine]]
"""Opens one episode's engine."""


@dataclass(frozen=True)
class Policy:
    key: str
    kind: Literal["weights", "endpoint", "reference"]
    start: Callable[[], AbstractContextManager[EngineFor]]


def model_policy(
    weights: Weights, settings: EngineSettings, serving: Serving, note_version: Callable[[str, str], None]
) -> Policy:
    @contextmanager
    def embedded() -> Iterator[EngineFor]:
        with EmbeddedEngine(weights, settings).running() as engine:
            yield lambda harness, task: nullcontext(engine)

    @contextmanager
    def vllm() -> Iterator[EngineFor]:
        context = settings.context_of(weights.folder)
        with vllm_servers(weights, settings, serving) as servers:
            for server in servers:
                note_version("vLLM", block_on(server.version()))
            replicas = Replicas(servers, serving.outage_s)
            yield _connected(replicas, lambda link: VllmEngine(link, context, settings.template_options))

    key = content_key(weights.key, settings.model_dump())
    return Policy(key, "weights", vllm if settings.kind == "vllm" else embedded)


def endpoint_policy(
    name: str, settings: EndpointSettings, sampling: frozenset[str], budget: Budget, outage_s: float
) -> Policy:
    """`sampling` names the keys of [episode] to send. The URL enters no key, so the name does."""
    replicas = Replicas([settings.server(name)], outage_s)

    @contextmanager
    def start() -> Iterator[EngineFor]:
        endpoint = Endpoint(settings, sampling, settings.describe(name).context_tokens, budget)
        yield _connected(replicas, lambda link: EndpointEngine(link, endpoint))

    model = settings.model_dump(include={"model", "context_tokens", "extra"})
    return Policy(content_key("endpoint", name, model, sorted(sampling)), "endpoint", start)


def reference_policy(student: Weights | None, settings: EngineSettings) -> Policy:
    """With a `student`, its episodes are demonstrations in that model's template."""

    @contextmanager
    def start() -> Iterator[EngineFor]:
        template = None
        if student:
            template = Template(student.folder, settings)
        yield lambda harness, task: nullcontext(ReferenceEngine(harness, task, template))

    rendering = student and (student.key, settings.context_tokens, settings.template_options)
    return Policy(content_key("reference", rendering), "reference", start)


def _connected(replicas: Replicas, make: Callable[[Connection], Engine]) -> EngineFor:
    @asynccontextmanager
    async def open_engine(harness: Harness, task: Admitted) -> AsyncIterator[Engine]:
        async with replicas.connect() as connection:
            yield make(connection)

    return open_engine
