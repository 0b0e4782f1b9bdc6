"""The report of outcomes that were made elsewhere."""

from collections.abc import Sequence
from pathlib import Path

from mhrl.errors import InputError
from mhrl.report.build import Choices, Training, build_report
from mhrl.report.credit import corpus_signals
from mhrl.report.text import Json
from mhrl.store.outcomes import read_outcomes
from mhrl.store.run_reports import is_run_report, read_run_reports


def report_of_files(
    paths: Sequence[Path],
    choices: Choices,
    corpus: Path | None,
    arms: Sequence[str],
    harnesses: Sequence[str],
) -> Json:
    """`paths` are one outcome table, or run reports that `arms` and `harnesses` name."""
    others = [path for path in paths if not is_run_report(path)]
    if others and (len(paths) > 1 or arms or harnesses):
        raise InputError(
            f"{others[0]} is not a SWE-bench run report. Only those can be combined, or named by --arm and "
            "--harness."
        )
    reports = None if others else read_run_reports(paths, arms, harnesses)
    outcomes, training = reports.outcomes if reports else read_outcomes(paths[0]), Training()
    if corpus and "arm" in outcomes.columns:
        episodes = read_outcomes(corpus, partial_credit=True)
        signals = corpus_signals(episodes, outcomes["arm"].unique(maintain_order=True).to_list())
        spelt = {name.lower(): name for name in outcomes["harness"].unique()}
        used = [spelt.get(name.lower(), name) for name in episodes["harness"].unique(maintain_order=True)]
        training = Training(used, list(signals))
    return build_report(outcomes, choices, training, unsubmitted=reports.unsubmitted if reports else {})
