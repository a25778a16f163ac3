"""The commands that judge logs and attempts. None of them imports torch."""

import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import date
from pathlib import Path

from speedrun.errors import Refusal
from speedrun.experiments.attempt import Attempt, gather_whole
from speedrun.experiments.record import Leaderboard, Record, Row, checked_result
from speedrun.experiments.sweep import SWEEP_PICTURE, check_rankable, rank_variants, ranking_text
from speedrun.logs import reports
from speedrun.logs.reading import read_source
from speedrun.logs.result import Evidence, Result, loss_fields, score


@contextmanager
def refusal_as_json(wanted: bool) -> Iterator[None]:
    try:
        yield
    except Refusal as refusal:
        if wanted:
            print(reports.as_json({"refused": str(refusal), "significant": False}))
        raise


def scored_as(evidence: Evidence, step: int | None, field: str | None) -> tuple[int | None, str]:
    """A reproduction knows its scored step and loss, which its logs do not name."""
    if len(evidence.attempt_folders) == 1 and (attempt := Attempt.open(evidence.attempt_folders[0])).reproduction:
        return step or attempt.scored_step or None, field or attempt.scored_field
    return step, field or "val_loss"


def extract(options: Namespace) -> None:
    sys.stdout.buffer.write(read_source(options.log).encode())


def verify(options: Namespace) -> int:
    with refusal_as_json(options.json):
        evidence = gather_whole(options.paths)
        result = score(evidence, *scored_as(evidence, options.step, options.field), options.target, options.track)
    print(reports.as_json(reports.verdict(result)) if options.json else reports.verdict_text(result))
    return 0 if result.significant else 1


def compare(options: Namespace) -> None:
    with refusal_as_json(options.json):
        new_runs, old_runs = gather_whole([options.new]), gather_whole([options.old])
        fields = [options.field if options.field in loss_fields(one.runs) else None for one in (new_runs, old_runs)]
        if options.field not in fields:
            raise Refusal(f"neither result has {options.field}.")
        new = score(new_runs, *scored_as(new_runs, options.new_step, options.new_field or fields[0]))
        old = score(old_runs, *scored_as(old_runs, options.old_step, options.old_field or fields[1]))
        print(reports.as_json(reports.comparison(new, old)) if options.json else reports.comparison_text(new, old))


def rank_attempts(options: Namespace) -> None:
    folders = [path for path in options.folders if path.name != SWEEP_PICTURE] or options.folders  # as from OUT/*
    attempts = [Attempt.open(folder) for folder in {folder.resolve(): folder for folder in folders}.values()]
    check_rankable(attempts)
    rows = rank_variants(attempts)
    print(reports.as_json(rows) if options.json else ranking_text(rows))


def plot(options: Namespace) -> None:
    from speedrun.logs.plot import draw, labelled_results

    results = labelled_results(options.paths)
    if options.label and len(options.label) != len(results):
        raise Refusal(f"there are {len(results)} curves and {len(options.label)} labels. Give one --label for each.")
    if options.label:
        results = [(label, runs) for label, (_, runs) in zip(options.label, results, strict=True)]
    draw(results, options.out, options.field, options.x == "time", options.target)
    print(f"Wrote {options.out}")


def rival(named: str | None, table: Leaderboard | None, result: Result) -> Row | None:
    """The record that `--against` names."""
    if named is None:
        return None
    if (number := named.removeprefix("#")).isdecimal() and not (table is None and Path(named).exists()):
        if table is None:
            raise Refusal(f"--against {named} names a row of upstream's table. Give the record's logs, or --upstream.")
        if result.departure:
            raise Refusal(f"these runs are not the benchmark, so they cannot be compared with row {number}.")
        return table.row(int(number))
    reports.check_comparable(result, old := score(gather_whole([Path(named)])))
    return Row(Path(named).resolve().name, old.step, old.mean, len(old.runs))


def submit(options: Namespace) -> None:
    attempt = Attempt.open(options.folder)
    result = checked_result(attempt, options.step)
    clone = options.upstream or (attempt.upstream and Path(attempt.upstream))
    table = Leaderboard(clone) if clone else None
    record = Record(
        attempt=attempt,
        result=result,
        name=options.name,
        description=options.description,
        authors=options.author,
        number=table.number_for(options.number) if table else options.number,
        day=date.today(),
        against=rival(options.against, table, result),
        is_best=bool(table and not result.departure and table.is_best(result.step)),
    )
    record.check(labelled=options.not_benchmark)
    folder = record.write(options.records or Path(clone or ".", "records"))
    if table and not record.departure and options.records is None:
        table.add(record.row())
        print(f"Added row {record.number} to {table.path}.")
    print(f"Wrote {folder}. Nothing was committed or pushed. Its row:\n{record.row()}")
    if record.against:
        print(record.comparison().replace("\\", ""))
    if not record.departure and result.earliest_step != result.step:
        print(f"Step {result.earliest_step} passes too, and the rules allow it: --step {result.earliest_step}")
