"""Read a trace, and simulate its threads and streams: work is hidden only where nothing waits for it."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from benchmarks.null_gpu.cost import LAUNCH, QUEUE, SHARE, price

MAIN_THREAD = "0"


@dataclass(eq=False, slots=True)
class Task:
    """Work for a thread or a stream. It starts when the tasks that it comes after have ended."""

    seconds: float = 0
    share: float = 0  # of the GPU
    waiting_for: int = 0
    followers: list["Task"] = field(default_factory=list)
    end: float = 0.0

    def after(self, *earlier: "Task") -> "Task":
        for task in earlier:
            task.followers.append(self)
        self.waiting_for += len(earlier)
        return self


def simulate(first: Task) -> None:
    now, running = 0.0, {first: 0.0}
    while running:
        crowding = max(1.0, sum(task.share for task in running))
        slowness = {task: crowding if task.share else 1.0 for task in running}
        done = min(running, key=lambda task: running[task] * slowness[task])
        passed = running.pop(done) * slowness[done]
        done.end = now = now + passed
        running = {task: left - passed / slowness[task] for task, left in running.items()}
        for task in done.followers:
            task.waiting_for -= 1
            if not task.waiting_for:
                running[task] = task.seconds


class Call(NamedTuple):
    part: str  # of the step, as the last `part` line named it; "refresh" on another thread
    kind: str
    name: str
    numbers: tuple[float, ...]
    amount: float  # FLOPs or bytes
    seconds: float


class Wait(NamedTuple):
    place: str
    on_main_thread: bool


@dataclass
class Interval:
    """What lies between two marks of a trace. The work of another thread belongs to the interval that asked for it."""

    calls: list[Call] = field(default_factory=list)
    waits: Counter[Wait] = field(default_factory=Counter)
    label: str = ""
    graphs: int = 0  # compiled by its end
    peak_bytes: float = 0
    seconds: float = 0


class Timeline:
    """Each thread and each stream is a chain of tasks. Events and jobs tie the chains together."""

    def __init__(self, ranks: int) -> None:
        self.ranks, self.first, self.part = ranks, Task(), "step"
        self.intervals, self.ends = [Interval()], [self.first]
        self.threads: dict[str, Task] = defaultdict(lambda: self.first)  # the last task of each
        self.streams: dict[str, Task] = defaultdict(lambda: self.first)
        self.signals: dict[str, tuple[Task, Interval]] = defaultdict(lambda: (self.first, self.intervals[0]))
        self.launched: dict[str, list[Task]] = defaultdict(list)
        self.working_for: dict[str, Interval] = {}
        self.places: dict[str, str] = {}

    def add(self, thread: str, stream: str, kind: str, name: str, *rest: str) -> None:
        host, device, signal = self.threads[thread], self.streams[stream], " ".join([name, *rest])
        interval = self.working_for.get(thread, self.intervals[-1])
        match kind:
            case "part":
                self.part = name
            case "place":
                self.places[thread] = unquote(name)
            case "post":
                self.signals[signal] = host, interval
            case "join":
                self.threads[thread] = Task().after(host, self.signals[signal][0])
                if thread != MAIN_THREAD:
                    self.working_for[thread] = self.signals[signal][1]
            case "record":
                self.streams[stream] = Task().after(host, device)
                self.signals[signal] = self.streams[stream], interval
            case "after":
                self.streams[stream] = Task().after(host, device, self.signals[signal][0])
            case "wait":
                event, recorded_in = self.signals[signal]
                awaited = {"stream": [device], "event": [event], "device": list(self.streams.values())}[name]
                self.threads[thread] = Task().after(host, *awaited)
                if name != "event" or recorded_in is interval:  # an earlier step's event leaves the GPU busy
                    interval.waits[Wait(self.places.pop(thread, "inside torch"), thread == MAIN_THREAD)] += 1
            case "mark":
                interval.label, interval.graphs, interval.peak_bytes = name, int(rest[0]), float(rest[1])
                self.ends.append(Task().after(host, device))
                self.intervals.append(Interval())
            case _:
                numbers = [float(word) for word in rest]
                amount, seconds = price(kind, name, numbers, self.ranks)
                part = self.part if thread == MAIN_THREAD else "refresh"
                interval.calls.append(Call(part, kind, name, tuple(numbers), amount, seconds))
                self.launch(thread, stream, Task(seconds, SHARE.get(kind, 1)), is_launch=kind != "aten")

    def launch(self, thread: str, stream: str, task: Task, is_launch: bool) -> None:
        """An ATen call's launches have lines of their own, so its traffic costs the host nothing more."""
        if is_launch:
            queue = self.launched[stream]
            self.threads[thread] = Task(LAUNCH).after(self.threads[thread], *queue[-QUEUE : 1 - QUEUE])
            queue.append(task)
        self.streams[stream] = task.after(self.threads[thread], self.streams[stream])


def read_trace(trace: Path, ranks: int) -> list[Interval]:
    """The intervals that a mark has ended."""
    timeline = Timeline(ranks)
    for line in trace.read_text().split("\n")[:-1]:
        timeline.add(*line.split())
    simulate(timeline.first)
    for interval, start, end in zip(timeline.intervals, timeline.ends, timeline.ends[1:], strict=False):
        interval.seconds = end.end - start.end
    return timeline.intervals[:-1]
