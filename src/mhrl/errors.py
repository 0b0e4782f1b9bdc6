"""Errors, typed by whose fault they are."""

import difflib
import sys
from collections.abc import Iterable


class MhrlError(Exception):
    """A failure that is explained in full by its message."""

    exit_code = 1


class InputError(MhrlError):
    """The user's file, option or study is wrong."""

    exit_code = 2


class Paused(MhrlError):
    """The job was told to stop, and can be resumed."""

    exit_code = 75


class HostError(MhrlError):
    """This machine cannot do the job. Retrying will not help, so the run stops."""


class InfraError(MhrlError):
    """One episode failed through no act of the policy. It is retried and never scored."""


class IntegrityError(MhrlError):
    """Going on would give a number that cannot be trusted."""


def require_linux() -> None:
    if sys.platform != "linux":
        raise HostError(
            "Sandboxes need Linux. Run mhrl in a Linux virtual machine, in WSL 2, or in a container started "
            "with `docker run --privileged`. Commands that only read outcomes work anywhere."
        )


def suggest(word: str, valid: Iterable[str]) -> str:
    """The end of an error message: the valid name nearest to `word`, or all of them if none is near."""
    names = list(valid)
    by_lower_case = {name.lower(): name for name in names}
    if near := difflib.get_close_matches(word.lower(), by_lower_case, n=1, cutoff=0.5):
        return f"Did you mean {by_lower_case[near[0]]!r}?"
    return f"Choose from: {', '.join(names[:20])}{', ...' if len(names) > 20 else ''}."
