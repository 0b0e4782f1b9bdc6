"""A model's files, and a key of their content. Nothing here needs torch."""

import importlib.util
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

lazy from huggingface_hub import snapshot_download
lazy from huggingface_hub.errors import HfHubHTTPError, HFValidationError, LocalEntryNotFoundError

from mhrl.errors import HostError, InputError
from mhrl.files import cache_dir, write_atomically
from mhrl.keys import content_key, file_key

Precision = Literal["auto", "bf16", "fp32"]
ToolFormat = Literal["hermes", "qwen3_coder"]
"""How a model writes a tool call, by vLLM's name for its parser: as JSON, or as tags."""
_TOKENIZER = ["*token*.json", "tokenizer.model", "vocab.json", "merges.txt", "chat_template.*"]
_COMPANIONS = ["generation_config.json", "*processor*.json", *_TOKENIZER]
_PATTERNS = ["*.safetensors", "*.index.json", "config.json", *_COMPANIONS]


@dataclass(frozen=True)
class Weights:
    key: str
    """Of the files and the precision, since both decide what the model samples."""
    folder: Path
    precision: Precision
    name: str
    """As the user knows it."""


def find_weights(name: str, base: Path, precision: Precision = "auto") -> Weights:
    """`name` is a folder, relative to `base`, or a model on the Hugging Face hub."""
    if not all(
        importlib.util.find_spec(package) for package in ("torch", "transformers", "peft", "tensorboard")
    ):
        raise HostError("Running a model needs the train extra. In mhrl's folder: pip install '.[train]'")
    folder = base / os.path.expanduser(name)
    if not folder.is_dir():
        folder = _download(name, folder)
    files = _matching(folder, _PATTERNS)
    if not (folder / "config.json").exists() or not any(file.suffix == ".safetensors" for file in files):
        raise InputError(f"The model {name!r} needs a config.json and weights in .safetensors files.")
    key = content_key({file.name: _remembered_key(file) for file in files}, precision)
    return Weights(key, folder, precision, name)


def companion_files(folder: Path) -> set[Path]:
    """Those that training leaves as they are."""
    return _matching(folder, _COMPANIONS)


def chat_template(folder: Path) -> str:
    if (folder / "chat_template.jinja").exists():
        return (folder / "chat_template.jinja").read_text(encoding="utf-8")
    config = folder / "tokenizer_config.json"
    return str(json.loads(config.read_bytes()).get("chat_template", "")) if config.exists() else ""


def tool_format(folder: Path) -> ToolFormat | None:
    template = chat_template(folder)
    if "<tool_call>" not in template:
        return None
    return "qwen3_coder" if "<function=" in template else "hermes"


def _matching(folder: Path, patterns: list[str]) -> set[Path]:
    return {file for pattern in patterns for file in folder.glob(pattern)}


def _download(name: str, tried: Path) -> Path:
    try:
        return Path(snapshot_download(name, allow_patterns=_PATTERNS, ignore_patterns="*/*"))
    except (HfHubHTTPError, HFValidationError, LocalEntryNotFoundError) as error:
        cause = str(error).strip().splitlines()[0]
        raise InputError(f"There is no folder {tried}, and no model {name!r} on the hub: {cause}") from error


def _remembered_key(file: Path) -> str:
    """Hashing a large model takes a minute, so the result is kept for as long as the file is unchanged."""
    status = file.stat()
    memo = cache_dir() / "hashes" / content_key(str(file.resolve()), status.st_size, status.st_ctime_ns)
    if not memo.exists():
        write_atomically(memo, file_key(file).encode())
    return memo.read_text()
