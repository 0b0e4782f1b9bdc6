"""Tasks, scripted engines and tiny models that several test files use."""

import asyncio
import difflib
import json
import tempfile
from importlib.metadata import distribution
from pathlib import Path

import numpy as np

from mhrl.engines.engine import Completion
from mhrl.episode import Tokens
from mhrl.tasks.sources import Files
from mhrl.tasks.task import Task

_MANIFESTS = tempfile.TemporaryDirectory()
BROKEN = "def add(a, b):\n    return a - b\n"
FIXED = "def add(a, b):\n    return a + b\n"
HIDDEN = "from calc import add\n\n\ndef test_add():\n    assert add(2, 3) == 5\n"
EXISTING = "from calc import add\n\n\ndef test_zero():\n    assert add(1, 0) == 1\n"


def diff(name, before, after):
    old, new = (f"a/{name}" if before else "/dev/null"), (f"b/{name}" if after else "/dev/null")
    return "".join(difflib.unified_diff(before.splitlines(True), after.splitlines(True), old, new)).encode()


GOLD = diff("calc.py", BROKEN, FIXED)


def calc_task(**changes):
    fields = {
        "id": "calc",
        "statement": "add(2, 3) in calc.py is wrong.",
        "source": Files({"calc.py": BROKEN, "test_old.py": EXISTING, ".gitignore": "build/\n"}),
        "gold_patch": GOLD,
        "test_patch": diff("test_hidden.py", "", HIDDEN),
        "fail_to_pass": ("test_hidden.py::test_add",),
        "pass_to_pass": ("test_old.py::test_zero",),
    }
    return Task(**fields | changes)


def calc_row(folder, name="calc", **changes):
    """A SWE-bench row whose repository is written under `folder`."""
    (folder / name).mkdir(exist_ok=True)
    (folder / name / "calc.py").write_text(BROKEN)
    (folder / name / "README").write_text(name)
    row = {
        "instance_id": name,
        "problem_statement": f"calc.py is wrong ({name})",
        "repo_path": name,
        "patch": GOLD.decode(),
        "test_patch": diff("test_hidden.py", "", HIDDEN).decode(),
        "FAIL_TO_PASS": ["test_hidden.py::test_add"],
    }
    return row | changes


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def bash(command):
    return f"```bash\n{command}\n```"


def tokens(prompt, sampled, logprobs=None):
    recorded = np.full(len(sampled), -1.0) if logprobs is None else logprobs
    return Tokens(np.array(prompt, np.int32), np.array(sampled, np.int32), np.array(recorded, np.float32))


def completion(reply, ids):
    message = {"role": "assistant", "content": reply} if isinstance(reply, str) else reply
    return Completion(message, "tool_calls" if "tool_calls" in message else "stop", ids, ids.usage)


class ScriptedEngine:
    """A scripted model. It gives its replies in order, repeats the last, and raises any that is an error."""

    context_tokens = 32_768

    def __init__(self, *replies, delay=0.0):
        self.replies, self.delay, self.requests = replies, delay, []

    async def complete(self, request):
        self.requests.append(request)
        number = len(self.requests)
        reply = self.replies[min(number, len(self.replies)) - 1]
        await asyncio.sleep(self.delay)
        if isinstance(reply, Exception):
            raise reply
        return completion(reply, tokens([1, 2, number], [7, 8]))


CHAT_TEMPLATE = (
    "{% for message in messages %}<s>{{ message.role }} {{ message.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant {% endif %}"
)


def save_tiny_model(folder, words, family="qwen3", whole_replies=(), **config):
    """A random model that knows `words`, and each of `whole_replies` as a single token.

    A setting of `...` is left to the family.
    """
    import torch
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

    vocabulary = {word: index for index, word in enumerate(["?", "<s>", "</s>", *words])}
    core = Tokenizer(models.WordLevel(vocabulary, unk_token="?"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    core.add_special_tokens(["<s>", "</s>"])
    core.add_tokens(list(whole_replies))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>", chat_template=CHAT_TEMPLATE)
    tokenizer.save_pretrained(folder)
    sizes = {
        "vocab_size": core.get_vocab_size(),
        "hidden_size": 32,
        "intermediate_size": 64,
        "head_dim": 8,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 2048,
        "initializer_range": 0.2,
        "bos_token_id": 1,
        "eos_token_id": 2,
        "pad_token_id": None,
    }
    torch.manual_seed(0)
    chosen = {name: value for name, value in (sizes | config).items() if value is not ...}
    AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **chosen)).save_pretrained(folder)
    return folder


def qwen_template(name="qwen3"):
    """Qwen's own chat template, which the trl package ships."""
    return distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja").read_text()


def stock_model(folder):
    """The model under transformers' own attention: the independent source of expected values."""
    import torch
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def stock_logprobs(model, call, temperature=1.0):
    import torch

    ids = torch.tensor(np.concatenate([call.prompt, call.sampled]), dtype=torch.long)
    logprobs = (model(ids[None, :-1]).logits[0] / temperature).log_softmax(-1)
    return logprobs.gather(1, ids[1:, None])[len(call.prompt) - 1 :, 0]


def manifest_of(episodes, collector="someone", temperature=1.0):
    """Freezes (task, harness, reward, calls) tuples through a real ledger. A call is `Tokens` or a `Call`."""
    import polars as pl

    from mhrl.episode import Call, Ending, Grade, Rollout, Verdict
    from mhrl.store.ledger import Label, Planned, open_ledger
    from mhrl.store.manifest import freeze

    with open_ledger(None, write=True) as ledger:
        plan = []
        for number, (task, harness, reward, calls) in enumerate(episodes):
            made = [
                call if isinstance(call, Call) else Call([], {}, call, usage=call.usage) for call in calls
            ]
            label = Label(f"e{number}", "collect", collector, harness, "1", task, number)
            ledger.add_rollout(label, Rollout(Ending.FINISHED, b"patch", made))
            ledger.set_grade(
                label.key, "g", label.key, Grade(Verdict.RESOLVED if reward else Verdict.UNRESOLVED)
            )
            plan.append(Planned("collect", "base", None, harness, task, number, label.key))
        ledger.set_plan(plan)
        graded = ledger.outcomes().with_columns(kept=pl.lit(True))
        return freeze(ledger, graded, collector, temperature, Path(tempfile.mkdtemp(dir=_MANIFESTS.name)))


def random_episodes(random, words=43):
    """Calls that extend, cut and rewrite each other's histories, with repeats, as harnesses' do."""
    histories, episodes = [random.integers(words, size=9).tolist()], []
    for number in range(random.integers(2, 7)):
        calls = []
        for _ in range(random.integers(1, 5)):
            history = histories[random.integers(len(histories))]
            kept = history if random.random() < 0.5 else history[: random.integers(1, len(history) + 1)]
            prompt = kept + random.integers(3, size=random.integers(4)).tolist()
            sampled = random.integers(3, size=random.integers(1, 7)).tolist()
            calls.append(tokens(prompt, sampled, random.normal(-4, 0.7, len(sampled))))
            histories.append(prompt + sampled)
        episodes.append(("task", "harness", number % 2, calls))
    return episodes
