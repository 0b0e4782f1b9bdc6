"""`react`: the paper's minimal loop. One bash command per turn, in plain text."""

from mhrl.engines.engine import Chat
from mhrl.episode import Action, Message
from mhrl.harnesses.guest.client import fenced
from mhrl.harnesses.harness import Harness
from mhrl.harnesses.meanings import NO_TOOL, Arguments, Meanings, shell_block
from mhrl.harnesses.programs import shell_actions
from mhrl.harnesses.script import next_of, say
from mhrl.harnesses.solution import Solution


class React(Harness):
    program = "react"

    def meanings(self) -> Meanings:
        return {NO_TOOL: _actions}

    def reference(self, solution: Solution, chat: Chat) -> Message:
        return next_of([say(fenced(command, "bash")) for command in (solution.command(), "submit")], chat)


def _actions(reply: Arguments) -> set[Action]:
    command = shell_block(reply)
    return {Action.SUBMIT} if command.strip() == "submit" else shell_actions(command)
