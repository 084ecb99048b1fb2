"""Heartbeats between ranks, sent through the job's key-value store and not through collectives.

Each interval, a rank writes its status and reads three keys: the previous rank's status, the number
of the latest roll call, and the job's failure, if any. A rank that suspects a problem starts a roll
call: all ranks post a fresh status and their stacks, and it reads them. If it finds a failure, it
posts that for all ranks.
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
from megatron_lite.supervision import job_failure, processes
from megatron_lite.supervision.hang_detection import Hang, RankStatus, detect_hang, find_overdue
from megatron_lite.supervision.job_failure import JobFailure
from megatron_lite.supervision.progress import Limit, ProgressTracker, Timeouts

_UNSET = "0"  # the shared keys' initial value, since reading a missing key would block
_COMMON_ERROR_SECONDS = 2  # how long to wait for the other ranks to raise the same error


class Heartbeat:
    """The heartbeat thread of one rank.

    Every live rank calls `on_failure(failure, is_reporter)` before any exits. One is the reporter.
    """

    def __init__(
        self,
        store: dist.Store,
        size: int,
        tracker: ProgressTracker,
        timeouts: Timeouts,
        on_failure: Callable[[JobFailure, bool], None],
    ) -> None:
        self._store, self._size, self._tracker = store, size, tracker
        self.timeouts, self.uptime, self._on_failure = timeouts, tracker.uptime, on_failure
        self._thread = threading.Thread(target=self._run, name=processes.THREAD_NAME, daemon=True)
        self._wake, self._closing = threading.Event(), False
        self._failure_lock = threading.Lock()  # never released: only the first failure counts
        self._own = self._rank_0 = tracker.status()
        self._roll_call_key, self._roll_call_at = _UNSET, -timeouts.reply
        self._neighbour_status, self._neighbour_at = b"", 0.0
        self._own_error: BaseException | None = None
        self._fallback: JobFailure | None = None
        self._sigterm_seen = False
        self.store_replied_at = 0.0
        self.failure: JobFailure | None = None
        self.reported = threading.Event()  # `failure` is printed, and every live rank knows it

    def start(self, barrier: Callable[[], object]) -> None:
        for key in ("roll-call", "failure"):
            self._store.compare_set(key, "", _UNSET)
        self._publish()
        barrier()
        self._rank_0 = RankStatus(**json.loads(self._store.get("status/0")))
        self.store_replied_at = self._neighbour_at = self.uptime()
        self._thread.start()

    def close(self) -> None:
        self._closing = True
        self._wake.set()
        if self.failure is None:
            self._thread.join(self.timeouts.reply)

    def report_error(self, error: BaseException) -> None:
        """Report an exception that this rank raised by itself."""
        self._own_error = error
        self._wake.set()

    def report_blocked(self, fallback: JobFailure) -> None:
        """Report that this rank cannot go on. If no other rank is the cause, post `fallback`."""
        self._fallback = self._fallback or fallback
        self._wake.set()

    def report_sigterm(self) -> None:
        """Look for a dead rank early: a launcher sends SIGTERM to the others when one dies."""
        self._sigterm_seen = True

    def report_store_lost(self) -> None:
        # No store, no election: the last rank reports, as the least likely to fail with rank 0.
        failure = job_failure.from_lost_store(self._rank_0, self._tracker.status())
        self._handle_failure(failure, self._own.rank == self._size - 1, acknowledge=False)

    def _run(self) -> None:
        try:
            while not self._closing and self.failure is None:
                self._poll_store()
                if self.failure is None and (failure := self._check_for_failure()):
                    text = json.dumps([self._own.rank, asdict(failure)])
                    self._accept_failure(self._store.compare_set("failure", _UNSET, text))
                if self.failure is None:
                    self._wake.wait(self.timeouts.heartbeat)
                    self._wake.clear()
        except RuntimeError:  # torch's errors for a closed connection or a timeout
            if not self._closing:
                self.report_store_lost()

    def _poll_store(self) -> None:
        keys = ["roll-call", "failure", f"status/{(self._own.rank - 1) % self._size}"]
        roll_call, failure, neighbour = self._store.multi_get(keys)
        now = self.store_replied_at = self.uptime()
        if neighbour != self._neighbour_status:
            self._neighbour_status, self._neighbour_at = neighbour, now
        if failure.decode() != _UNSET:
            self._accept_failure(failure)
        elif roll_call.decode() != self._roll_call_key:
            self._answer_roll_call(roll_call.decode())
        else:
            self._publish()

    def _publish(self) -> None:
        self._own = replace(
            self._tracker.status(),
            neighbour_silence=self.uptime() - self._neighbour_at,
            roll_call=int(self._roll_call_key.split()[0]),
            sequence=self._own.sequence + 1,
        )
        self._store.set(f"status/{self._own.rank}", json.dumps(asdict(self._own)))

    def _answer_roll_call(self, roll_call_key: str) -> None:
        self._roll_call_key, self._roll_call_at = roll_call_key, self.uptime()
        self._store.set(f"stack/{self._own.rank}", processes.format_stacks(self._tracker.thread))
        self._publish()
        self._store.add(f"answers/{self._own.roll_call}", 1)

    def _check_for_failure(self) -> JobFailure | None:
        own, timeouts = self._own, self.timeouts
        if self._own_error:
            return self._report_own_error(self._own_error)
        # While a roll call is open, only the rank that started it decides.
        since_roll_call = self.uptime() - self._roll_call_at
        if own.roll_call and since_roll_call < timeouts.reply + timeouts.heartbeat:
            return None
        if self._fallback:
            return self._find_failed_rank(self._fallback)
        if limit := self._tracker.exceeded_limit():
            return self._name_overdue_ranks(limit)
        idle = 0.0 if own.untimed else own.idle
        if max(idle, own.neighbour_silence) >= timeouts.stall:
            return self._check_for_hang()
        if own.neighbour_silence >= timeouts.reply and self._neighbour_has_exited():
            return self._check_for_dead_rank()  # a wait at the store would never notice
        # These early roll calls stop well before the hang check is due, so that none delays it.
        if self._sigterm_seen and timeouts.reply <= idle < timeouts.stall / 2:
            return self._check_for_dead_rank()
        return None

    def _report_own_error(self, error: BaseException) -> JobFailure:
        """Wait briefly first: an error that all ranks raise, such as a NaN loss, names no rank."""
        on_all_ranks = False
        if isinstance(error, Error):
            self._store.add("raised", 1)
            timeout = min(_COMMON_ERROR_SECONDS, self.timeouts.reply)
            on_all_ranks = self._await_count("raised", self._size, timeout)
            if on_all_ranks and self._own.rank > 0:
                # Let rank 0 report, since the ranks' messages may differ, as in a local path.
                poll(lambda: self._store.get("failure").decode() != _UNSET, self._size, timeout)
        return job_failure.from_exception(error, self._own, on_all_ranks)

    def _find_failed_rank(self, fallback: JobFailure) -> JobFailure | None:
        """The job cannot go on. Find the rank that caused that, or else return `fallback`."""
        if not (statuses := self._run_roll_call()):
            return None
        hang = detect_hang(statuses, self._own.roll_call, self.timeouts.reply, max_silence=0)
        if hang is None or hang.kind == "all_stalled":
            return fallback
        if hang.kind == "unresponsive":
            return self._from_hang(hang, statuses)
        stuck = replace(hang, kind="stuck")  # "busy" too, since the job cannot wait for it
        return fallback if fallback.is_hang else self._from_hang(stuck, statuses)

    def _neighbour_has_exited(self) -> bool:
        return processes.has_exited(json.loads(self._neighbour_status)["process"])

    def _name_overdue_ranks(self, limit: Limit) -> JobFailure | None:
        if not (statuses := self._run_roll_call()):
            return None
        hang = find_overdue(statuses, self._own.roll_call)
        if hang.kind == "unresponsive":
            return self._from_hang(hang, statuses)
        stack = self._store.get(f"stack/{hang.ranks[0]}").decode()
        return job_failure.from_overdue(hang, statuses, limit, stack)

    def _check_for_dead_rank(self) -> JobFailure | None:
        """Fail only for a process that has exited: a slow one may still save before preemption."""
        if not (statuses := self._run_roll_call()):
            return None
        hang = detect_hang(statuses, self._own.roll_call, self.timeouts.stall, max_silence=0)
        if hang is None or hang.kind != "unresponsive":
            return None
        exited = tuple(rank for rank in hang.ranks if processes.has_exited(statuses[rank].process))
        if exited:
            return self._from_hang(replace(hang, ranks=exited), statuses)
        warning = job_failure.unresponsive_warning(hang, statuses, self._own.roll_call)
        self._warn_once(f"unresponsive/{hang.ranks[0]}", warning)
        return None

    def _check_for_hang(self) -> JobFailure | None:
        """The stall timeout has passed. Find out whether the job is hung or only slow."""
        stall, previous = self.timeouts.stall, None
        # Ranks answer at different moments, so one that has just been unblocked can look stuck.
        # A second roll call rules that out.
        for _ in range(2):
            if not (statuses := self._run_roll_call()):
                return None
            hang = detect_hang(statuses, self._own.roll_call, stall, max_silence=stall / 2)
            if hang is None:
                return None
            if hang.kind == "busy":
                culprit, message = statuses[hang.ranks[0]], self._from_hang(hang, statuses).message
                self._warn_once(f"busy/{culprit.iteration}/{culprit.phase}", message)
                return None
            if hang.kind == "unresponsive" or (previous and hang.ranks[0] in previous.ranks):
                return self._from_hang(hang, statuses)
            previous = hang
        return None

    def _run_roll_call(self) -> list[RankStatus] | None:
        """Every rank's latest status, or None if another rank started a roll call first."""
        key = f"{self._own.roll_call + 1} by {self._own.rank}"
        if self._store.compare_set("roll-call", self._roll_call_key, key).decode() != key:
            return None
        self._answer_roll_call(key)
        self._await_count(f"answers/{self._own.roll_call}", self._size, self.timeouts.reply)
        texts = self._store.multi_get([f"status/{rank}" for rank in range(self._size)])
        self.store_replied_at = self.uptime()
        return [RankStatus(**json.loads(text)) for text in texts]

    def _from_hang(self, hang: Hang, statuses: list[RankStatus]) -> JobFailure:
        stack = b"" if hang.kind == "unresponsive" else self._store.get(f"stack/{hang.ranks[0]}")
        return job_failure.from_hang(hang, statuses, self._own.roll_call, stack.decode())

    def _warn_once(self, subject: str, message: str) -> None:
        if self._store.add(f"warned/{subject}", 1) == 1:
            print_stderr(f"warning: {message}")

    def _await_count(self, key: str, count: int, timeout: float) -> bool:
        return poll(lambda: self._store.add(key, 0) >= count, self._size, timeout)

    def _accept_failure(self, text: bytes) -> None:
        reporter, fields = json.loads(text)
        self._handle_failure(JobFailure(**fields), reporter == self._own.rank, acknowledge=True)

    def _handle_failure(self, failure: JobFailure, is_reporter: bool, acknowledge: bool) -> None:
        if not self._failure_lock.acquire(blocking=False):
            return
        self.failure = failure
        try:
            self._on_failure(failure, is_reporter)
            # Wait for all live ranks: the first exit ends the job, and perhaps the store.
            with suppress(RuntimeError):
                if acknowledge:
                    self._store.add("acknowledged", 1)
                    alive = self._size - len(failure.to_kill)
                    self._await_count("acknowledged", alive, self.timeouts.reply)
            for process in failure.to_kill:
                processes.kill_if_local(process)
        finally:
            self.reported.set()
