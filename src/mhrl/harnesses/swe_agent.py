"""SWE-agent, unmodified, with its default configuration. No registry has it, so the user installs it."""

import re
import shutil
from functools import cached_property, partial
from pathlib import Path
from typing import Self

import yaml
from pydantic import model_validator

from mhrl.engines.engine import Chat
from mhrl.episode import Action, Message
from mhrl.harnesses.harness import MODEL, PATIENCE_S, URL, External, HostPath, Job, Launch
from mhrl.harnesses.meanings import EDITOR, Meanings, editor, shell
from mhrl.harnesses.script import next_of, use
from mhrl.harnesses.solution import Solution
from mhrl.keys import content_key, folder_key
from mhrl.sandbox import tools
from mhrl.sandbox.build import install_for
from mhrl.sandbox.tools import Mount
from mhrl.sandbox.workspace import INBOX, Sandbox

_HOME = "/mhrl/swe-agent"
_PARTS = ("sweagent", "config", "tools")
"""The rest of the folder stays out of the sandbox, as it may hold keys and earlier solutions."""
_PARSERS = ("tree-sitter==0.21.3", "tree-sitter-languages==1.10.2")
_BASHRC = f"""\
export PYTHONPATH={_HOME}/parsers
pip() {{ case "$*" in "install tree-sitter==0.21.3") ;; "install tree-sitter-languages") unset -f pip;; *) command pip "$@";; esac; }}
"""  # noqa: E501
"""SWE-agent 1.1.0 installs these two into the task's Python at each start. It finds them mounted instead."""
_TOOLS = {
    "submit": Action.SUBMIT,
    **dict.fromkeys(["edit", "insert"], Action.EDIT),
    "create": Action.WRITE,
    **dict.fromkeys(["find_file", "search_dir", "search_file"], Action.SEARCH),
    **dict.fromkeys(["open", "goto", "scroll_up", "scroll_down", "filemap"], Action.INSPECT),
}
"""All but `submit` come with its other configurations."""


class SweAgent(External):
    program = "swe-agent"

    path: HostPath
    """The folder of its source, which holds `config/` and `tools/`."""
    environment: HostPath | None = None
    """The Python environment that it is installed in, if that is not a folder of `path`."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if missing := [part for part in _PARTS if not Path(self.path, part).is_dir()]:
            raise ValueError(f"{self.path} is not SWE-agent's folder: it has no {missing[0]}/.")
        if not self._libraries:
            raise ValueError(
                f"There is no Python environment with swe-rex in {self.environment or self.path}. "
                "Name the one that SWE-agent is installed in as `environment`."
            )
        return self

    @property
    def _libraries(self) -> Path | None:
        root, pattern = Path(self.environment or self.path), "lib/python3.??/site-packages/swerex"
        return next(
            (found.parent for found in sorted(root.glob(("" if self.environment else "*/") + pattern))), None
        )

    @cached_property
    def release(self) -> str:
        source = Path(self.path, "sweagent/__init__.py").read_text()
        version = re.search(r'__version__ = "(.*)"', source)
        files = content_key([folder_key(Path(self.path, part)) for part in _PARTS])
        return f"{version[1] if version else 'unknown'}+{files[:12]}"

    def _python(self) -> tuple[str, Path]:
        assert self._libraries
        return self._libraries.parent.name.removeprefix("python"), self._libraries

    def install_program(self, sandbox: Sandbox) -> list[Mount]:
        """It runs on our own Python of the same version, so no more of the host is shown."""
        version, libraries = self._python()
        parsers = tools.cached("harnesses/swe-agent-parsers", lambda new: _install_parsers(sandbox, new))
        return [
            tools.python(version),
            Mount(libraries, f"{_HOME}/libraries"),
            Mount(parsers, f"{_HOME}/parsers"),
            *(Mount(Path(self.path, part), f"{_HOME}/{part}") for part in _PARTS),
        ]

    def launch_program(self, job: Job) -> Launch:
        limits = dict.fromkeys(["per_instance_cost_limit", "total_cost_limit", "max_input_tokens"], 0)
        model = {
            "name": f"openai/{MODEL}",
            "api_base": URL,
            "api_key": "unused",
            "completion_kwargs": {"timeout": PATIENCE_S},
        }
        config = {
            "agent": {"model": model | limits},
            "env": {
                "deployment": {"type": "local"},
                "repo": {"type": "preexisting", "repo_name": job.workdir[1:]},
            },
            "problem_statement": {"type": "text_file", "path": f"{INBOX}/task.txt", "id": "task"},
            "output_dir": "/root/.swe-agent",
        }
        start = (
            f"import site, sys; sys.path.insert(0, '{_HOME}'); site.addsitedir('{_HOME}/libraries'); "
            "from sweagent.run.run import main; main()"
        )
        return Launch(
            [
                *(f"/mhrl/python-{self._python()[0]}/bin/python", "-IS", "-c", start, "run"),
                *("--config", f"{_HOME}/config/default.yaml", "--config", f"{INBOX}/task.yaml"),
            ],
            {"task.yaml": yaml.safe_dump(config), "task.txt": job.statement, "~/.bashrc": _BASHRC},
            {"SWE_AGENT_TRAJECTORY_DIR": "/root"},
        )

    def meanings(self) -> Meanings:
        """Each of its tools is also a command in its shell."""
        own = _TOOLS | {f"str_replace_editor {command}": action for command, action in EDITOR.items()}
        return {**_TOOLS, "str_replace_editor": editor, "bash": partial(shell, own=own)}

    def reference(self, solution: Solution, chat: Chat) -> Message:
        """The first `submit` is answered with a request to review the change."""
        return next_of([use("bash", command=solution.typed_command()), use("submit")], chat)


def _install_parsers(sandbox: Sandbox, folder: Path) -> None:
    """One folder serves every Python that they are built for, since their modules are named by version."""
    for version in ("3.8", "3.9", "3.10", "3.11", "3.12"):
        install_for(sandbox, version, folder / "one", _PARSERS)
        shutil.copytree(folder / "one", folder, dirs_exist_ok=True)
        shutil.rmtree(folder / "one")
