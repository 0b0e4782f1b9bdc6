"""How a study's own models are served."""

import json
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, JsonValue, model_validator

from mhrl.engines.http import Address, KeyVariable
from mhrl.errors import InputError
from mhrl.settings import Settings


class EngineSettings(Settings):
    """These change what a harness gets, so they enter each episode's key."""

    kind: Literal["embedded", "vllm"] = "embedded"
    context_tokens: int | None = Field(None, ge=16)
    """By default the model's own."""
    template_options: dict[str, JsonValue] = Field({})
    """Variables for the chat template, such as `enable_thinking`."""
    args: list[str] = Field([])
    """More flags for `vllm serve`."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.args and self.kind != "vllm":
            raise ValueError('args are for vLLM. Set kind = "vllm", or remove them.')
        if ours := sorted(
            self.template_options.keys() & {"messages", "tools", "tokenize", "add_generation_prompt"}
        ):
            raise ValueError(f"template_options cannot set {ours[0]!r}.")
        return self

    def context_of(self, folder: Path) -> int:
        try:
            config = json.loads((folder / "config.json").read_bytes())
            text = config.get("text_config", config)
            own = int(text.get("max_position_embeddings", text.get("n_positions", self.context_tokens)))
        except (ValueError, AttributeError, TypeError) as error:
            raise InputError(
                f"The config.json in {folder} does not give a context size. Set engine.context_tokens."
            ) from error
        if (self.context_tokens or 0) > own:
            raise InputError(f"engine.context_tokens is {self.context_tokens}, but the model has only {own}.")
        return self.context_tokens or own


class Serving(Settings):
    """Where vLLM runs. None of this enters a key."""

    vllm: str = "vllm"
    """The program."""
    vllm_args: list[str] = Field([])
    """Flags that change only speed or memory."""
    gpus: Annotated[list[Annotated[int, Field(ge=0)]], Field(min_length=1)] | None = None
    """Positions among the visible GPUs. By default all."""
    tensor_parallel: int = Field(1, ge=1)
    """GPUs per replica."""
    servers: list[Address] = Field([])
    """vLLM servers that the user runs. With these, mhrl starts none."""
    servers_key_variable: KeyVariable | None = None
    outage_s: float = Field(600, gt=0)
    """How long a server's outage is waited out."""


def gpu_positions(gpus: list[int] | None, visible: int) -> list[int]:
    """`machine.gpus`, checked against how many GPUs are visible. By default all of them."""
    positions = gpus or list(range(visible))
    if len(set(positions)) < len(positions) or any(position >= visible for position in positions):
        raise InputError(f"machine.gpus should be distinct positions among the {visible} visible GPUs.")
    return positions
