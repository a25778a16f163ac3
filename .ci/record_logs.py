"""Reproduce every value that goes with the real logs in the folder given, through the command line."""

import contextlib
import io
import json
import sys
from pathlib import Path

from speedrun.cli import run_speedrun

ROOT = Path(sys.argv[1])
faults, checked = [], 0


def speedrun(*arguments):
    with contextlib.redirect_stdout(out := io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        try:
            run_speedrun([*map(str, arguments), "--json"])
        except SystemExit as stopped:
            return stopped.code, json.loads(out.getvalue())


def expect(what, found, wanted, digits=None):
    global checked
    checked += 1
    if not (found == wanted or (digits is not None and abs(found - wanted) <= 0.5001 * 10**-digits)):
        faults.append(f"{what}: {found!r}, not {wanted!r}")


def expect_report(what, status, report, wanted):
    expect(f"{what} status", status, 0 if wanted["significant"] else 1)
    for key in ("step", "n", "significant"):
        expect(f"{what} {key}", report.get(key), wanted[key])
    expect(f"{what} mean", report.get("mean", 0), wanted["mean"], 6)


def names(paths):
    return sorted(Path(path).name for path in paths)


table = json.loads((ROOT / "expected.json").read_text())
rows = {row["row"]: row for row in table["rows"]}
for number, row in rows.items():
    status, report = speedrun("verify", ROOT / row["folder"], "--step", row["step"], "--field", row["field"])
    expect_report(f"row {number}", status, report, row)
    expect(f"row {number} published mean", report["mean"], row["published_mean"], 4)
    expect(f"row {number} published n", report["n"], row["published_n"])
    expect(f"row {number} pace", report["ms_per_step"], row["ms_per_step"], 2)
    for key in ("gpu", "world_size"):
        expect(f"row {number} {key}", report[key], row[key])

for pair in table["pairwise"]:
    new, old = rows[pair["new"]], rows[pair["old"]]
    options = [f"--{side}-{key}={row[key]}" for side, row in (("new", new), ("old", old)) for key in ("step", "field")]
    _, report = speedrun("compare", ROOT / new["folder"], ROOT / old["folder"], *options)
    expect(f"{pair} statistic", report["statistic"], pair["statistic"], 6)
    expect(f"{pair} significant", report["significant"], pair["significant"])

for case in json.loads((ROOT / "awkward/expected.json").read_text())["cases"]:
    for check in case["checks"]:
        folder, what = ROOT / "awkward" / case["folder"] / check.get("subfolder", ""), f"{case['case']} {check['step']}"
        status, report = speedrun("verify", folder, "--step", check["step"], "--field", check["field"])
        if check["outcome"] == "refuse":
            expect(f"{what} status", status, 2)
            for name in [*check.get("lacking_step", ()), *check.get("planned_steps", ())]:
                expect(f"{what} names {name}", name in report["refused"], True)
            continue
        expect_report(what, status, report, check)
        found, wanted = (
            {(aside["why"], *names([aside["file"], aside.get("of") or ""])) for aside in one["set_aside"]}
            for one in (report, check)
        )
        expect(f"{what} set aside", found, wanted)
        if case["case"] != "duplicate-log":  # where either copy may be the one counted
            expect(f"{what} counted", names(report["counted"]), sorted(check["counted"]))
        expect(f"{what} warns", any("muon_lr" in warning for warning in report["warnings"]), "muon_lr" in check)

for record in json.loads((ROOT / "track1/expected.json").read_text())["records"]:
    status, report = speedrun("verify", ROOT / "track1" / record["folder"])
    what = f"Track 1 record {record['record']}"
    expect_report(what, status, report, record | {"significant": record["p"] is not None and record["p"] < 0.01})
    expect(f"{what} p", report["p"], record["p"], record["p"] and 8)
    expect(f"{what} time", 1000 * report["seconds"], record["mean_train_time_ms"], 1)

print(f"{checked - len(faults)} of {checked} values of the record logs are reproduced.", *faults, sep="\n")
sys.exit(bool(faults))
