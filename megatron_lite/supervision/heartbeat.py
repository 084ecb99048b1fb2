"""The thread through which ranks hear of each other outside the collectives.

Each period a rank writes one key of the job's store and reads three: the heartbeat of the rank
before it, the number of the latest roll call, and the verdict. Only when something is amiss does
one rank call the roll, read every heartbeat, and post a verdict for all.
"""

import json
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, replace

import torch.distributed as dist

from megatron_lite.errors import Error
from megatron_lite.parallel.barrier import poll
from megatron_lite.parallel.failure import print_stderr
from megatron_lite.supervision import verdicts
from megatron_lite.supervision.blame import Finding, RankStatus, blame
from megatron_lite.supervision.processes import THREAD_NAME, is_gone, kill_if_here, stacks
from megatron_lite.supervision.progress import ProgressTracker, Timing, Uptime
from megatron_lite.supervision.verdicts import Verdict

_NONE = "0"  # the first value of the shared keys, since reading an unset key would block
_CHORUS_SECONDS = 2  # for an error that every rank will raise to reach them all


class Heartbeat:
    def __init__(
        self,
        store: dist.Store,
        size: int,
        pulse: ProgressTracker,
        timing: Timing,
        uptime: Uptime,
        on_verdict: Callable[[Verdict, bool], None],
    ) -> None:
        """`on_verdict(verdict, speaks)` runs on every rank that can hear, before any of them exits;
        `speaks` is true on one."""
        self._store, self._size, self._pulse = store, size, pulse
        self._timing, self._uptime, self._on_verdict = timing, uptime, on_verdict
        self._thread = threading.Thread(target=self._run, name=THREAD_NAME, daemon=True)
        self._wake, self._closing = threading.Event(), False
        self._deciding = threading.Lock()  # taken once, and kept
        self._own = self._first = pulse.read()
        self._roll_key, self._roll_at = _NONE, -timing.grace
        self._neighbour, self._neighbour_at = b"", 0.0
        self._raised: BaseException | None = None
        self._cut_off: Verdict | None = None
        self._hurried = False
        self.heard_at = 0.0  # when the store last answered
        self.verdict: Verdict | None = None
        self.settled = threading.Event()  # the verdict is printed and known to all who can hear

    def start(self, barrier: Callable[[], object]) -> None:
        for key in ("roll", "verdict"):
            self._store.compare_set(key, "", _NONE)
        self._publish()
        barrier()
        self._first = RankStatus(**json.loads(self._store.get("beat/0")))
        self.heard_at = self._neighbour_at = self._uptime()
        self._thread.start()

    def close(self) -> None:
        self._closing = True
        self._wake.set()
        if self.verdict is None:
            self._thread.join(self._timing.grace)

    def report_raised(self, error: BaseException) -> None:
        """This rank has failed by itself."""
        self._raised = error
        self._wake.set()

    def report_cut_off(self, fallback: Verdict) -> None:
        """This rank cannot go on, perhaps because of another. If none is to blame, `fallback`."""
        self._cut_off = self._cut_off or fallback
        self._wake.set()

    def hurry(self) -> None:
        """The launcher may be ending the job because a rank died. Find out while there is time."""
        self._hurried = True

    def report_store_lost(self) -> None:
        # The ranks cannot elect a speaker now. The last is least likely to share the first's fate.
        verdict = verdicts.store_lost(self._first, self._pulse.read())
        self._conclude(verdict, self._own.rank == self._size - 1, tell=False)

    def _run(self) -> None:
        try:
            while not self._closing and self.verdict is None:
                self._listen()
                if self.verdict is None and (verdict := self._deliberate()):
                    text = json.dumps([self._own.rank, asdict(verdict)])
                    self._adopt(self._store.compare_set("verdict", _NONE, text))
                if self.verdict is None:
                    self._wake.wait(self._timing.period)
                    self._wake.clear()
        except RuntimeError:  # torch's errors for a closed connection or a timeout
            if not self._closing:
                self.report_store_lost()

    def _listen(self) -> None:
        before = f"beat/{(self._own.rank - 1) % self._size}"
        roll, verdict, neighbour = self._store.multi_get(["roll", "verdict", before])
        now = self.heard_at = self._uptime()
        if neighbour != self._neighbour:
            self._neighbour, self._neighbour_at = neighbour, now
        if verdict.decode() != _NONE:
            self._adopt(verdict)
        elif roll.decode() != self._roll_key:
            self._answer(roll.decode())
        else:
            self._publish()

    def _publish(self) -> None:
        self._own = replace(
            self._pulse.read(),
            neighbour_silence=self._uptime() - self._neighbour_at,
            roll=int(self._roll_key.split()[0]),
            serial=self._own.serial + 1,
        )
        self._store.set(f"beat/{self._own.rank}", json.dumps(asdict(self._own)))

    def _answer(self, roll_key: str) -> None:
        self._roll_key, self._roll_at = roll_key, self._uptime()
        self._store.set(f"stack/{self._own.rank}", stacks(self._pulse.thread))
        self._publish()
        self._store.add(f"answers/{self._own.roll}", 1)

    def _deliberate(self) -> Verdict | None:
        own, timing = self._own, self._timing
        if self._raised:
            return self._report_own_error(self._raised)
        # While one rank's roll call is open, the others leave the judging to it.
        if self._uptime() - self._roll_at < timing.grace + timing.period and own.roll:
            return None
        if self._cut_off:
            return self._find_failed_rank(self._cut_off)
        idle = 0.0 if own.unbounded else own.idle
        if max(idle, own.neighbour_silence) >= timing.patience:
            return self._check_for_hang()
        # These early calls stop well before an inquiry is due, so that none holds it up.
        if self._hurried and timing.grace <= idle < timing.patience / 2:
            return self._search_for_dead()
        return None

    def _report_own_error(self, error: BaseException) -> Verdict:
        """A loss that is not finite stops every rank, and is not the fault of the quickest."""
        by_all = False
        if isinstance(error, Error):
            self._store.add("raised", 1)
            by_all = self._counted("raised", self._size, min(_CHORUS_SECONDS, self._timing.grace))
        return verdicts.raised(error, self._own, by_all)

    def _find_failed_rank(self, fallback: Verdict) -> Verdict | None:
        """The job is lost already: find out to whom."""
        if not (beats := self._call_roll()):
            return None
        finding = blame(beats, self._own.roll, self._timing.grace, silence=0)
        if finding is None or finding.kind == "standstill":
            return fallback
        if finding.kind == "silent":
            return self._verdict(finding, beats)
        return fallback if fallback.hang else self._verdict(replace(finding, kind="stuck"), beats)

    def _search_for_dead(self) -> Verdict | None:
        """A short silence must not end the job: it may be about to save for a preemption."""
        if not (beats := self._call_roll()):
            return None
        finding = blame(beats, self._own.roll, self._timing.patience, silence=0)
        if finding is None or finding.kind != "silent":
            return None
        if gone := tuple(rank for rank in finding.ranks if is_gone(beats[rank].process)):
            return self._verdict(replace(finding, ranks=gone), beats)
        suspicion = verdicts.suspected(finding, beats, self._own.roll)
        self._warn_once(f"silent/{finding.ranks[0]}", suspicion)
        return None

    def _check_for_hang(self) -> Verdict | None:
        """Something has taken too long: find out whether it is a hang."""
        patience, previous = self._timing.patience, None
        # Ranks do not answer at one instant, so one that has just been released can look stuck.
        # A second call clears it.
        for _ in range(2):
            if not (beats := self._call_roll()):
                return None
            finding = blame(beats, self._own.roll, patience, silence=patience / 2)
            if finding is None:
                return None
            if finding.kind == "busy":
                culprit, message = beats[finding.ranks[0]], self._verdict(finding, beats).message
                self._warn_once(f"busy/{culprit.iteration}/{culprit.phase}", message)
                return None
            if finding.kind == "silent" or (previous and finding.ranks[0] in previous.ranks):
                return self._verdict(finding, beats)
            previous = finding
        return None

    def _call_roll(self) -> list[RankStatus] | None:
        """Every rank's latest beat, or None if another rank has begun a call first."""
        key = f"{self._own.roll + 1} by {self._own.rank}"
        if self._store.compare_set("roll", self._roll_key, key).decode() != key:
            return None
        self._answer(key)
        self._counted(f"answers/{self._own.roll}", self._size, self._timing.grace)
        texts = self._store.multi_get([f"beat/{rank}" for rank in range(self._size)])
        self.heard_at = self._uptime()
        return [RankStatus(**json.loads(text)) for text in texts]

    def _verdict(self, finding: Finding, beats: list[RankStatus]) -> Verdict:
        stack = b"" if finding.kind == "silent" else self._store.get(f"stack/{finding.ranks[0]}")
        return verdicts.found(finding, beats, self._own.roll, stack.decode())

    def _warn_once(self, subject: str, message: str) -> None:
        if self._store.add(f"warned/{subject}", 1) == 1:
            print_stderr(f"warning: {message}")

    def _counted(self, key: str, count: int, timeout: float) -> bool:
        return poll(lambda: self._store.add(key, 0) >= count, self._size, timeout)

    def _adopt(self, text: bytes) -> None:
        speaker, fields = json.loads(text)
        self._conclude(Verdict(**fields), speaker == self._own.rank, tell=True)

    def _conclude(self, verdict: Verdict, speaks: bool, tell: bool) -> None:
        if not self._deciding.acquire(blocking=False):
            return
        self.verdict = verdict
        try:
            self._on_verdict(verdict, speaks)
            # The first exit makes the launcher end all ranks, and may take the store with it.
            with suppress(RuntimeError):
                if tell:
                    self._store.add("told", 1)
                    self._counted("told", self._size - len(verdict.silent), self._timing.grace)
            for process in verdict.silent:
                kill_if_here(process)
        finally:
            self.settled.set()
