"""Turn the traces of a dry run into its report: faults, and estimates for each kind of step."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

from benchmarks.null_gpu.cost import CAPACITY
from benchmarks.null_gpu.timeline import Call, Interval
from optimizers.checks import Kind

REPORT_FORMAT = 1
MOST_KERNELS = 30
ROWS = {"triton": "compiled kernels", "aten": "eager kernels", "kernel": "eager kernels", "copy": "eager kernels"}
UNITS = {"product": "tflop", "attention": "tflop", "triton": "gb", "aten": "gb", "collective": "gb"}


def row_of(call: Call) -> str:
    if call.kind in ROWS:
        return f"{call.part}: {ROWS[call.kind]}"
    return f"{'network' if call.kind == 'collective' else call.part}: {call.kind} {call.name}"


def kernel_of(call: Call) -> str:
    shape = "×".join(f"{side:.0f}" for side in call.numbers) if call.kind in ("product", "solver") else ""
    return f"{call.kind} {call.name} {shape}".strip()


def mean_figures(weighted: list[tuple[Interval, float]], by_kernel: bool = False) -> dict[str, dict[str, float]]:
    """The calls, work and time of the mean step, the costliest first. The weights add up to 1."""
    table: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for interval, weight in weighted:
        for call in interval.calls:
            row = table[kernel_of(call) if by_kernel else row_of(call)]
            row["calls"] += weight * (by_kernel or call.kind != "aten")
            row["ms"] += weight * 1e3 * call.seconds
            if unit := UNITS.get(call.kind):
                row[unit] += weight * call.amount / (1e9 if unit == "gb" else 1e12)
    ordered = sorted(table.items(), key=lambda item: -item[1]["ms"])
    return {name: {key: round(value, 3) for key, value in row.items()} for name, row in ordered}


def list_waits(intervals: Iterable[Interval]) -> list[dict[str, Any]]:
    waits = sorted({wait for interval in intervals for wait in interval.waits})
    return [{"place": wait.place, "thread": "main" if wait.on_main_thread else "refresh"} for wait in waits]


def estimates(weighted: list[tuple[Interval, float]], peak_bytes: float) -> dict[str, Any]:
    return {
        "step_ms": round(sum(1e3 * interval.seconds * weight for interval, weight in weighted), 1),
        "peak_gb": round(peak_bytes / 1e9, 1),
        "parts": mean_figures(weighted),
        "kernels": dict(list(mean_figures(weighted, by_kernel=True).items())[:MOST_KERNELS]),
    }


def general_faults(late_graphs: int, peak_bytes: float) -> list[str]:
    found = {
        f"{late_graphs} graphs are compiled after the warm-up. TORCH_LOGS=recompiles says why.": late_graphs,
        f"The peak of {peak_bytes / 1e9:.0f} GB does not fit an H100. Lower --micro-batch.": peak_bytes > CAPACITY,
    }
    return [fault for fault, holds in found.items() if holds]


def judge_tour(kinds: list[Kind], traces: list[list[Interval]]) -> dict[str, Any]:
    """A step takes as long as it does on the slowest of the ranks that were run."""
    total = sum(len(kind.steps) for kind in kinds)
    visits = list(zip(*([one for one in trace if one.label == "step"] for trace in traces), strict=True))
    slowest = [max(ranks, key=lambda interval: interval.seconds) for ranks in visits]
    weighted = [(interval, len(kind.steps) / total) for kind, interval in zip(kinds, slowest, strict=True)]
    late = max(trace[-1].graphs - trace[0].graphs for trace in traces)  # the first interval is the warm-up
    peak = max(trace[-1].peak_bytes for trace in traces)
    rows, stalls = [], []
    for kind, ranks, interval in zip(kinds, visits, slowest, strict=True):
        waits = list_waits(ranks)
        stalls += [wait["place"] for wait in waits if wait["thread"] == "main" and not kind.may_wait]
        span = {"first": kind.steps[0] + 1, "last": kind.steps[-1] + 1, "count": len(kind.steps)}
        rows.append(span | {"work": kind.work, "estimated_ms": round(1e3 * interval.seconds, 1), "waits": waits})
    faults = [f"An ordinary step makes the host wait for the GPU, in {place}" for place in dict.fromkeys(stalls)]
    return {
        "faults": general_faults(late, peak) + faults,
        "graphs": max(trace[-1].graphs for trace in traces),
        "waits": list_waits(interval for ranks in visits for interval in ranks),
        "kinds": rows,
        "estimated": estimates(weighted, peak),
    }


def holds_validation(interval: Interval) -> bool:
    directions = Counter(call.numbers[1] for call in interval.calls if call.kind == "attention")
    return directions[0] != directions[1]  # forward passes, and backward passes


def judge_script(traces: list[list[Interval]], warm: int, steps: int) -> dict[str, Any]:
    """The mean of the steps after the first `warm`, on the slowest rank. Steps that validate are left out."""
    counted = [[one for one in trace[warm:steps] if not holds_validation(one)] for trace in traces]
    if not all(counted):
        return {
            "faults": [f"The script took {len(traces[0])} steps, and none after the first {warm} could be counted."]
        }
    slowest = max(counted, key=lambda intervals: statistics.mean(interval.seconds for interval in intervals))
    peak = max(trace[-1].peak_bytes for trace in traces)
    return {
        "faults": general_faults(max(trace[-1].graphs - trace[warm - 1].graphs for trace in traces), peak),
        "graphs": max(trace[-1].graphs for trace in traces),
        "waits": list_waits(interval for intervals in counted for interval in intervals),
        "kinds": [],
        "estimated": estimates([(interval, 1 / len(slowest)) for interval in slowest], peak),
    }


def figure_lines(title: str, table: dict[str, dict[str, float]]) -> list[str]:
    width = min(80, max(map(len, [title, *table])))
    lines = ["", f"{title:<{width}} {'calls':>7} {'work':>12} {'estimated ms':>13}"]
    for name, row in table.items():
        work = "".join(f"{row[unit]:.2f} {unit.upper():<5}" for unit in ("tflop", "gb") if unit in row)
        lines.append(f"{name[:width]:<{width}} {row['calls']:7.1f} {work:>12} {row['ms']:13.1f}")
    return lines


def estimate_lines(report: dict[str, Any], kernels: bool) -> list[str]:
    estimated, kinds, lines = report["estimated"], report["kinds"], []
    if kinds:
        lines += ["", f"{'steps':<14} {'count':>6} {'estimated ms':>13}  rare work"]
    for kind in kinds:
        span = f"{kind['first']} to {kind['last']}" if kind["count"] > 1 else str(kind["first"])
        lines.append(f"{span:<14} {kind['count']:6} {kind['estimated_ms']:13.1f}  {', '.join(kind['work'])}".rstrip())
    parts = {name: row for name, row in estimated["parts"].items() if row["ms"] >= 0.05 or "uncosted" in name}
    lines += figure_lines("the mean step (parts overlap)", parts)
    lines += figure_lines("its costliest kernels", estimated["kernels"]) if kernels else []
    if report["waits"]:
        lines += ["", "The host waits for the GPU:"]
        lines += [f"  on the {wait['thread']} thread, in {wait['place']}" for wait in report["waits"]]
    minutes = sum(kind["count"] for kind in kinds) * estimated["step_ms"] / 60_000
    whole = f", {minutes:.1f} min of training without start-up and validation" if kinds else ""
    lines += ["", f"Estimated: {estimated['step_ms']} ms a step{whole}, and a peak of {estimated['peak_gb']} GB."]
    if any("uncosted" in name for name in parts):
        lines.append(
            "The real time will be longer: the cost model has no price for the parts that are marked uncosted."
        )
    return lines


def report_text(report: dict[str, Any], kernels: bool) -> str:
    lines = [f"Attention: {report['attention']}"] if report.get("attention") else []
    lines += estimate_lines(report, kernels) if "estimated" in report else []
    verdict = [f"FAULT: {fault}" for fault in report["faults"]]
    if not verdict:
        waits = ", and no ordinary step waits" if report["kinds"] else ""
        verdict = [f"OK: it runs, with {report['graphs']} compiled graphs. None comes after the warm-up{waits}."]
    return "\n".join([*lines, *verdict])
