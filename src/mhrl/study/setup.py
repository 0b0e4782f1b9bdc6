"""The tables that a study and an evaluation share: how episodes are run."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, Field, JsonValue, ValidationError

from mhrl.engines.endpoint import EndpointSettings
from mhrl.engines.settings import EngineSettings, Serving
from mhrl.errors import InputError
from mhrl.gateway.settings import EpisodeSettings
from mhrl.oracle.oracle import OracleSettings
from mhrl.sandbox.host import Host
from mhrl.sandbox.limits import Limits
from mhrl.settings import Settings, explain
from mhrl.training.settings import Placement
from mhrl.weights import Precision


def _named(name: str) -> str:
    if not name.strip():
        raise ValueError("needs a name.")
    return name


_Name = Annotated[str, AfterValidator(_named)]


class Machine(Serving, Host, Placement):
    """How the work is done. None of this enters a key, so it can change between runs of one study."""

    concurrency: int | None = Field(None, ge=1, le=1024)
    """Episodes at once. The default follows the cores and the free memory."""


class Setup(Settings):
    precision: Precision = "auto"
    """Of the arithmetic. Trained weights are always fp32."""
    harness: dict[_Name, dict[str, JsonValue]] = Field({})
    """Each is checked by the harness that it configures."""
    endpoints: dict[_Name, EndpointSettings] = Field({})
    engine: EngineSettings = EngineSettings()
    episode: EpisodeSettings = EpisodeSettings()
    sandbox: Limits = Limits()
    oracle: OracleSettings = OracleSettings()
    machine: Machine = Machine()

    def sent_to(self, endpoint: str) -> dict[str, Any]:
        """The sampling settings that an endpoint gets: only those that the user set."""
        chosen = self.episode.model_fields_set | (
            {"max_tokens"} if self.episode.max_episode_tokens else set()
        )
        names = chosen.intersection(["temperature", "max_tokens"]).difference(self.endpoints[endpoint].omit)
        return self.episode.model_dump(include=names)


def validated[S: Settings](kind: type[S], data: dict[str, Any], path: Path | None = None) -> S:
    try:
        return kind.model_validate(data)
    except ValidationError as error:
        raise InputError("\n".join(f"{path}: {line}" if path else line for line in explain(error))) from None
