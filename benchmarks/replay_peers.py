"""TRL's GRPOTrainer on the benchmark's rows, set up to be as fast as it can.

It pads all that it generates at once, so it gets the rows two at a time, in order of length. It has no KL
term here, which spares it a reference pass, and it ignores the recorded log-probabilities.
"""

import os
import sys
import tempfile
import time
from collections.abc import Mapping
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from replay_baselines import rows_of
from tokenizers import Tokenizer, models
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast
from trl import GRPOConfig, GRPOTrainer

from mhrl.training.packing import Record


def trl_seconds(folder: Path, records: Mapping[int, Record], merge: bool, bf16: bool) -> float:
    """For one optimizer step over every row. A merged row masks the tokens that were not sampled."""
    os.environ |= {"TRL_EXPERIMENTAL_SILENCE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    rows = []
    for calls in rows_of(records, merge):
        tokens, start = records[calls[-1]][0], records[calls[0]][1]
        sampled = np.zeros(len(tokens), int)
        for call in calls:
            sampled[records[call][1] : len(records[call][0])] = 1
        rows.append((tokens[:start].tolist(), tokens[start:].tolist(), sampled[start:].tolist()))
    rows.sort(key=lambda row: (len(row[1]).bit_length(), len(row[0])))
    rows = rows[len(rows) % 2 :]

    def rollout(prompts: list[str], trainer: GRPOTrainer) -> dict[str, Any]:
        first = 2 * int(prompts[0])
        prompt, completion, mask = map(list, zip(*rows[first : first + 2], strict=True))
        logprobs = [[0.0] * len(ids) for ids in completion]
        return {"prompt_ids": prompt, "completion_ids": completion, "logprobs": logprobs, "env_mask": mask}

    def reward(prompts: list[str], **others: Any) -> list[float]:
        return [0.0, 1.0]

    words = Tokenizer(models.WordLevel({"?": 0}, unk_token="?"))
    with tempfile.TemporaryDirectory() as scratch, redirect_stdout(sys.stderr):
        settings = GRPOConfig(
            scratch,
            per_device_train_batch_size=1,
            num_generations=2,
            steps_per_generation=2,
            gradient_accumulation_steps=len(rows),
            max_steps=1,
            max_completion_length=None,
            use_cpu=not torch.cuda.is_available(),
            bf16=bf16,
            activation_checkpointing=False,
            report_to="none",
            save_strategy="no",
            disable_tqdm=True,
        )
        trainer = GRPOTrainer(
            AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32),
            reward,
            settings,
            Dataset.from_dict({"prompt": [str(pair) for pair in range(len(rows) // 2)]}),
            processing_class=PreTrainedTokenizerFast(tokenizer_object=words, eos_token="?", pad_token="?"),
            rollout_func=rollout,
        )
        started = time.perf_counter()
        trainer.train()
        return time.perf_counter() - started
