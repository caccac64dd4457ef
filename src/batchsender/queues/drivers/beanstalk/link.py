"""One blocking connection, and the jobs that it has reserved.

A job's time to run is fixed when it is put, and a lease is chosen later. So a thread touches each
job for as long as its lease lasts, and releases it when the lease is over.
"""

import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from math import inf

from ...._core.errors import ConfigurationError, needs_extra
from ...errors import QueueError

with needs_extra("beanstalk"):
    import greenstalk

Client = greenstalk.Client[bytes]
Job = greenstalk.Job[bytes]

ANSWER_SECONDS = 10.0
TICK_SECONDS = 0.1
REPLACE_SECONDS = 1.0  # at least, between two replacements of a connection that is refused

REFUSALS: dict[type[Exception], str] = {
    greenstalk.DrainingError: "the server is draining, and takes no new job",
    greenstalk.OutOfMemoryError: "the server has no room in its memory or its binlog",
    greenstalk.BuriedError: "the server has no room in its memory",
}


@dataclass(eq=False, repr=False)
class Hold:
    job: Job
    priority: int
    ttr: int
    touched_at: float
    ends_at: float = inf


class BeanstalkLink:
    """Any thread may use it, inside `connected`."""

    def __init__(self, address: tuple[str, int]) -> None:
        self._address = address
        self._lock = threading.Lock()
        self._socket: socket.socket | None = None
        self._keeper: threading.Thread | None = None
        self._is_closed = False
        self._tend_at = 0.0
        self._replace_at = 0.0
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._client: Client | None = None
        self._using = self._watching = greenstalk.DEFAULT_TUBE
        self.holds: dict[int, Hold] = {}
        self.labelled: dict[str, bool] = {}  # by channel; a new server may have lost the labels

    @contextmanager
    def connected(self) -> Iterator[None]:
        with self._lock:
            try:
                if self._is_closed:
                    raise ConnectionError("it was closed")
                self._tend()
                yield
            except greenstalk.BeanstalkdError as error:
                self.note_refusal()
                answer = f"the server answered {type(error).__name__}"
                raise QueueError(REFUSALS.get(type(error), answer)) from None
            except (greenstalk.UnknownResponseError, AssertionError):  # its word for a cut line
                self._drop()
                raise QueueError("the answer was cut short, or is not from beanstalkd") from None
            except ConfigurationError:
                raise
            except Exception:
                self._drop()  # a late answer would be taken for that of the next command
                raise

    def note_refusal(self) -> None:
        """Connect anew, unless that would release jobs.

        A server drains when another takes its place, and only a new connection reaches that one.
        """
        if not self.holds and time.monotonic() >= self._replace_at:
            self._replace_at = time.monotonic() + REPLACE_SECONDS
            self._drop()

    @property
    def client(self) -> Client:
        if self._client is None:
            self._socket = socket.create_connection(self._address, ANSWER_SECONDS)
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._client = greenstalk.Client(self._socket, encoding=None)
        return self._client

    def using(self, tube: str) -> Client:
        if tube != self._using:
            self.client.use(tube)
            self._using = tube
        return self.client

    def reserve(self, tube: str) -> Job | None:
        if tube != self._watching:
            self.client.watch(tube)
            self.client.ignore(self._watching)
            self._watching = tube
        try:
            return self.client.reserve(timeout=0)
        except (greenstalk.TimedOutError, greenstalk.DeadlineSoonError):
            return None  # the server says either only when no job is ready

    # Holds. They end with the connection.

    def keep(self, hold: Hold) -> None:
        self.holds[hold.job.id] = hold
        if self._keeper is None:
            self._keeper = threading.Thread(target=self._keep, name="batchsender-ttr", daemon=True)
            self._keeper.start()

    def has(self, hold: Hold) -> bool:
        return self.holds.get(hold.job.id) is hold

    def touch(self, hold: Hold) -> bool:
        """False if the job is no longer ours."""
        if self.has(hold):
            try:
                hold.touched_at = time.monotonic()
                self.client.touch(hold.job)
            except greenstalk.NotFoundError:
                del self.holds[hold.job.id]
        return self.has(hold)

    def release(self, hold: Hold, delay: int) -> None:
        with suppress(greenstalk.NotFoundError):
            self.client.release(hold.job, hold.priority, delay)
        del self.holds[hold.job.id]

    def delete(self, hold: Hold) -> None:
        with suppress(greenstalk.NotFoundError):
            self.client.delete(hold.job)
        del self.holds[hold.job.id]

    def _keep(self) -> None:
        while True:
            time.sleep(TICK_SECONDS)
            with suppress(Exception), self.connected():  # which tends them
                pass
            with self._lock:
                if not self.holds:
                    self._keeper = None
                    return

    def _tend(self) -> None:
        """Whoever has the connection does it, so that a busy one cannot starve the keeper."""
        if (now := time.monotonic()) >= self._tend_at:
            for hold in list(self.holds.values()):
                if now >= hold.ends_at:
                    self.release(hold, delay=0)
                elif now >= hold.touched_at + hold.ttr / 3:
                    self.touch(hold)
            self._tend_at = time.monotonic() + TICK_SECONDS / 2

    # Closing.

    def close(self) -> None:
        self._is_closed = True
        with self._lock:
            if self._socket is not None:
                with suppress(OSError):  # the server hangs up once it has released our jobs
                    self._socket.shutdown(socket.SHUT_WR)
                    self._socket.recv(1)
            self._drop()

    def _drop(self) -> None:
        if self._client is not None:
            self._client.close()
        if self._socket is not None:
            self._socket.close()
        self._socket = None
        self._start_afresh()
