"""How the soak finds a stall or growth, from Linux's /proc."""

import contextlib
import os
import re
import statistics
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from pathlib import Path
from typing import NamedTuple

from soak_cases import SoakError

MIB = 1 << 20
STALL_S = 30.0


class Watchdog:
    """Fails when something takes STALL_S, not counting the time for which other programs kept it from a CPU."""

    def __init__(self, pids: list[int]) -> None:
        self.pids = pids
        self.pending: dict[object, tuple[float, Callable[[], str]]] = {}
        self.delays_ns = self.read_delays()
        self.ticked_at = time.monotonic()
        self.clock_s = self.starved_s = self.longest_s = 0.0

    def read_delays(self) -> dict[Path, int]:
        """How long each thread has waited for a CPU."""
        delays = {}
        for pid in self.pids:
            for thread in Path(f"/proc/{pid}/task").iterdir():
                with contextlib.suppress(FileNotFoundError, ProcessLookupError):
                    delays[thread] = int((thread / "schedstat").read_text().split()[1])
        return delays

    def tick(self) -> None:
        """Advances the clock by the time that has passed, less the longest that any thread waited for a CPU in it."""
        now, delays = time.monotonic(), self.read_delays()
        elapsed_s = now - self.ticked_at
        starved_s = min(max(ns - self.delays_ns.get(thread, 0) for thread, ns in delays.items()) / 1e9, elapsed_s)
        self.clock_s += elapsed_s - starved_s
        self.starved_s += starved_s
        self.ticked_at, self.delays_ns = now, delays

    @contextlib.contextmanager
    def limit(self, describe_failure: Callable[[], str]) -> Iterator[None]:
        self.pending[token := object()] = self.clock_s, describe_failure
        try:
            yield
        finally:
            del self.pending[token]

    def run(self, work: Callable[[], None]) -> None:
        """Watches `work`, which runs on another thread. After a stall, that thread ends when the servers are killed."""
        outcome = Future[None]()

        def run_work() -> None:
            try:
                work()
                outcome.set_result(None)
            except Exception as failure:
                outcome.set_exception(failure)

        threading.Thread(target=run_work, daemon=True).start()
        while not wait([outcome], timeout=0.25).done:
            self.tick()
            for started_s, describe_failure in self.pending.copy().values():
                self.longest_s = max(self.longest_s, self.clock_s - started_s)
                if self.longest_s > STALL_S:
                    raise SoakError(describe_failure())
        outcome.result()


def cpu_seconds(pids: list[int]) -> float:
    stats = [Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split() for pid in pids]
    return sum(int(stat[11]) + int(stat[12]) for stat in stats) / os.sysconf("SC_CLK_TCK")


class Measurement(NamedTuple):
    descriptors: int
    threads: int
    mappings: int  # a thread that nobody joins leaves its stack behind
    memory_mib: float  # resident, without mapped files
    folder_mib: float


ALLOWED_GROWTH = {"mappings": 8, "memory_mib": 0.5, "folder_mib": 0.5}  # beyond 3%, from the middle third to the last


def file_sizes(folder: Path) -> dict[Path, int]:
    sizes = {}
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                sizes[Path(parent, name)] = Path(parent, name).stat().st_size
    return sizes


def measure(pid: int, folder: Path) -> Measurement:
    process = Path(f"/proc/{pid}")
    status = dict(re.findall(r"(\w+):\s+(\d+)", (process / "status").read_text()))
    return Measurement(
        descriptors=len(os.listdir(process / "fd")),
        threads=int(status["Threads"]),
        mappings=(process / "maps").read_text().count("\n"),
        memory_mib=int(status["RssAnon"]) / 1024,
        folder_mib=sum(file_sizes(folder).values()) / MIB,
    )


def thirds(measurements: list[Measurement], field_name: str) -> list[float]:
    """The median of each third of the run. The first third is the warm-up."""
    values = [getattr(measurement, field_name) for measurement in measurements]
    return [statistics.median(values[len(values) * i // 3 : len(values) * (i + 1) // 3]) for i in range(3)]


def check_for_growth(name: str, measurements: list[Measurement]) -> None:
    for field_name, allowed in ALLOWED_GROWTH.items():
        _, middle, last = thirds(measurements, field_name)
        if last > 1.03 * middle + allowed:
            raise SoakError(f"growth: the {name} server's {field_name} went from {middle:.1f} to {last:.1f}")
