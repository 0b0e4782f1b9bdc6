"""Training settings. They are apart from the trainer so that a study can be read without torch."""

from typing import ClassVar, Literal, Self

from pydantic import Field, model_validator

from mhrl.settings import Settings

_PAPER_RATE = 3e-7
_LORA_RATE_FACTOR = 10


class OptimizerSettings(Settings):
    """AdamW at a constant rate, on fp32 weights."""

    usual_rate: ClassVar[float] = 1e-5
    most_step_tokens: ClassVar[int] = 65_536

    regime: Literal["trees", "records"] = "trees"
    """What a step holds: whole trees, or one call as in the paper."""
    lora_rank: int | None = Field(None, ge=1, le=1024)
    """By default every weight is trained."""
    learning_rate: float | None = Field(None, gt=0)
    epochs: int = Field(1, ge=1, le=1000)
    step_tokens: int | None = Field(None, ge=1)
    """Distinct tokens per step. By default `most_step_tokens`, or fewer if that would give few steps."""
    weight_decay: float = Field(0.01, ge=0)
    max_gradient_norm: float = Field(1.0, gt=0)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.regime == "records" and self.step_tokens:
            raise ValueError('step_tokens is for the regime "trees". With "records" a step is one call.')
        return self

    @property
    def rate(self) -> float:
        default = _PAPER_RATE if self.regime == "records" else self.usual_rate
        return self.learning_rate or default * (_LORA_RATE_FACTOR if self.lora_rank else 1)


class ReplaySettings(OptimizerSettings):
    usual_rate: ClassVar[float] = 1e-6
    most_step_tokens: ClassVar[int] = 262_144

    clip: float = Field(0.2, gt=0, lt=1)
    """How far the importance ratio may move from 1 before a token stops pulling."""
    dual_clip: float = Field(3.0, gt=1)
    """The most that the ratio counts for under a negative advantage."""
    kl: float = Field(0.01, ge=0)
    """The weight of the KL term to the starting model."""


class Placement(Settings):
    """Where training runs. It changes time and memory and not the gradient, so it enters no key."""

    micro_batch_tokens: int | None = Field(None, ge=1)
    """Tokens per forward pass. The default follows the longest call and the memory."""
    ranks: int | None = Field(None, ge=1, le=64)
    """Training processes on this machine. By default one per GPU."""
    launcher: list[str] = Field([])
    """A command that starts the ranks elsewhere, as torchrun does. It is given `-m MODULE FOLDER`."""
    resume_every_s: float = Field(1200, ge=0)
    """How long training goes between resume points."""

    @model_validator(mode="after")
    def _check_ranks(self) -> Self:
        if self.ranks and self.launcher:
            raise ValueError("The launcher decides how many ranks there are. Remove ranks.")
        return self
