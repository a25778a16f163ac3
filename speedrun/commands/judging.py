"""The commands that read logs."""

import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import date

from speedrun.attempts.folder import Attempt
from speedrun.attempts.ranking import check_rankable, rank_variants, ranking_text
from speedrun.logs import reports
from speedrun.logs.evidence import gather
from speedrun.logs.reading import read_source
from speedrun.logs.result import loss_fields, score
from speedrun.refusal import Refusal


@contextmanager
def refusal_as_json(wanted: bool) -> Iterator[None]:
    try:
        yield
    except Refusal as refusal:
        if wanted:
            print(reports.as_json({"refused": str(refusal), "significant": False}))
        raise


def extract(options: Namespace) -> None:
    sys.stdout.buffer.write(read_source(options.log).encode())


def verify(options: Namespace) -> int:
    with refusal_as_json(options.json):
        result = score(gather(options.paths), options.step, options.field, options.target, options.track)
    print(reports.as_json(reports.verdict(result)) if options.json else reports.verdict_text(result))
    return 0 if result.significant else 1


def compare(options: Namespace) -> None:
    with refusal_as_json(options.json):
        new_runs, old_runs = gather([options.new]), gather([options.old])
        fields = [
            options.field if options.field in loss_fields(one.runs) else "val_loss" for one in (new_runs, old_runs)
        ]
        if options.field not in fields:
            raise Refusal(f"neither result has {options.field}.")
        new = score(new_runs, options.new_step, options.new_field or fields[0])
        old = score(old_runs, options.old_step, options.old_field or fields[1])
        print(reports.as_json(reports.comparison(new, old)) if options.json else reports.comparison_text(new, old))


def rank(options: Namespace) -> None:
    attempts = [Attempt.open(folder) for folder in {folder.resolve(): folder for folder in options.folders}.values()]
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


def submit(options: Namespace) -> None:
    from speedrun.attempts.record import Record, checked_result

    attempt = Attempt.open(options.folder)
    result = checked_result(attempt, options.step)
    record = Record(attempt, result, options.name, options.description, options.author, options.number, date.today())
    record.check(labelled=options.not_benchmark)
    print(f"Wrote {record.write(options.records)}. Nothing was committed or pushed. Its row:\n{record.row()}")
    if not record.departure and result.earliest_step != result.step:
        print(f"Step {result.earliest_step} passes too, and the rules allow it: --step {result.earliest_step}")
