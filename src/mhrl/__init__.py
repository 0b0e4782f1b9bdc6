"""Multi-harness RL for coding agents. Each command of `mhrl` is a function here."""

from mhrl.api import (
    assign_credit,
    cache,
    check,
    evaluate,
    export,
    grade,
    init,
    make_report,
    plan,
    run,
    status,
    view,
)
from mhrl.errors import MhrlError

__all__ = [
    "MhrlError",
    "assign_credit",
    "cache",
    "check",
    "evaluate",
    "export",
    "grade",
    "init",
    "make_report",
    "plan",
    "run",
    "status",
    "view",
]
