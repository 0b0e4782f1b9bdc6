"""TRL's GRPOTrainer with the advantages of an mhrl credit rule. Written for TRL 1.21.

python examples/trl_credit.py HuggingFaceTB/SmolLM2-135M-Instruct cross
"""

import os
import sys
import tempfile
from typing import Any

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")  # TRL reports each trainer that is made.

import torch
from accelerate.utils import gather_object
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from mhrl.credit.lists import advantages


class CreditTrainer(GRPOTrainer):
    """Each row of the data set has a `task` and a `harness`, unless a `rollout_func` returns them.

    A rule sees one generation batch, which must hold all of a task's episodes.
    """

    def __init__(self, *arguments: Any, rule: str, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.rule = rule

    def _calculate_rewards(self, inputs: list[dict[str, Any]], *others: Any) -> torch.Tensor:
        # TRL returns the rewards of every process, with a column per reward function.
        scores = super()._calculate_rewards(inputs, *others)
        rewards = (scores * self.reward_weights.to(scores.device)).nansum(1)
        rewards[scores.isnan().all(1)] = torch.nan
        tasks, harnesses = (gather_object([row[name] for row in inputs]) for name in ("task", "harness"))
        self._credit = advantages(self.rule, tasks, harnesses, rewards.tolist(), seed=self.args.seed)
        return scores

    def _generate_and_score_completions(self, inputs: list[dict[str, Any]]) -> dict[str, Any]:
        batch = super()._generate_and_score_completions(inputs)
        own = self._credit.reshape(-1, len(inputs))[self.accelerator.process_index]
        return batch | {"advantages": batch["advantages"].new_tensor(own)}


# In place of real harnesses and an oracle: two ways to ask, and a check of the answer.
HARNESSES = {"sum": "{} + {} =", "question": "What is {} plus {} ? It is"}
ATTEMPTS = 4


def is_right(completions: list[str], answer: list[str], **others: Any) -> list[float]:
    return [float(right in text.split()) for text, right in zip(completions, answer, strict=True)]


def make_trainer(model: str, rule: str, out: str) -> CreditTrainer:
    rows = [
        {"task": f"{a}+{b}", "harness": name, "prompt": prompt.format(a, b), "answer": str(a + b)}
        for a, b in [(1, 2), (2, 2), (1, 1), (3, 1)]
        for name, prompt in HARNESSES.items()
    ]
    settings = GRPOConfig(
        out,
        # Together, these three put two whole tasks in each batch.
        shuffle_dataset=False,
        num_generations=ATTEMPTS,
        per_device_train_batch_size=2 * len(HARNESSES) * ATTEMPTS,
        max_completion_length=4,
        num_train_epochs=1,
        use_cpu=not torch.cuda.is_available(),
        bf16=False,
        report_to="none",
        save_strategy="no",
    )
    return CreditTrainer(model, is_right, settings, Dataset.from_list(rows), rule=rule)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        make_trainer(sys.argv[1], sys.argv[2], folder).train()
