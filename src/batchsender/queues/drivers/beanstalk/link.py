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

import anyio

from ...._core.errors import ConfigurationError, needs_extra
from ...errors import QueueError

with needs_extra("beanstalk"):
    import greenstalk

Client = greenstalk.Client[bytes]
Job = greenstalk.Job[bytes]

ANSWER_SECONDS = 10.0
TICK_SECONDS = 0.1
REPLACE_SECONDS = 1.0  # at least, between two replacements of a connection that is refused
PIPELINE_LENGTH = 200  # commands, few enough to fit in the socket's buffer
PIPELINE_BYTES = 128 * 1024

REFUSALS: dict[type[Exception], str] = {
    greenstalk.DrainingError: "the server is draining, and takes no new job",
    greenstalk.OutOfMemoryError: "the server has no room in its memory or its binlog",
    greenstalk.BuriedError: "the server has no room in its memory",
}


@dataclass(eq=False, repr=False)
class Hold:
    """The receipt of a lease. It outlives its reservation, and can move to another link."""

    job: Job
    link: "BeanstalkLink"
    #: The server's random id, since job numbers start again after a restart with no binlog.
    server: str
    #: The job's count of reservations, which a later lease by anyone raises.
    reserves: int
    priority: int
    ttr: int
    touched_at: float
    ends_at: float = inf
    is_acknowledged: bool = False
    is_settled: bool = False


class BeanstalkLink:
    """Any thread may use it, inside `connected`."""

    def __init__(self, address: tuple[str, int]) -> None:
        self._address = address
        self._lock = threading.Lock()
        self._socket: socket.socket | None = None
        self._keeper: threading.Thread | None = None
        self.is_closed = False
        #: True while it waits for an answer that has already made a call time out.
        self.is_stuck = False
        #: The event loop's tasks queue here, so that each link needs one thread.
        self.turn = anyio.CapacityLimiter(1)
        self._tend_at = 0.0
        self._replace_at = 0.0
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._client: Client | None = None
        self._server: str | None = None
        self._using = self._watching = greenstalk.DEFAULT_TUBE
        self.holds: dict[int, Hold] = {}
        self.labelled: dict[str, bool] = {}  # by channel; a new server may have lost the labels

    @contextmanager
    def connected(self) -> Iterator[None]:
        with self._lock:
            try:
                if self.is_closed:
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
            finally:
                self.is_stuck = False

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

    @property
    def server(self) -> str:
        if self._server is None:
            self._server = str(self.client.stats()["id"])
        return self._server

    def tube_stats(self, tubes: list[str]) -> list[bytes]:
        """Each tube's statistics as text, which is empty if the tube is gone.

        greenstalk would wait for each answer in turn, and parse all of it.
        """
        self.client.using()  # This connects, and shows that the server is a beanstalkd.
        assert self._socket is not None
        answers = []
        with self._socket.makefile("rb", PIPELINE_BYTES) as reader:
            for start in range(0, len(tubes), PIPELINE_LENGTH):
                page = tubes[start : start + PIPELINE_LENGTH]
                self._socket.sendall("".join(f"stats-tube {tube}\r\n" for tube in page).encode())
                for _ in page:
                    line = reader.readline()
                    size = 0 if line == b"NOT_FOUND\r\n" else _size_in(line)
                    answers.append(reader.read(size))
        return answers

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
        hold.link = self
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
        hold.is_settled = True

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
                if hold.is_acknowledged:  # That happened while this link was stuck.
                    self.delete(hold)
                elif now >= hold.ends_at:
                    self.release(hold, delay=0)
                elif now >= hold.touched_at + hold.ttr / 3:
                    self.touch(hold)
            self._tend_at = time.monotonic() + TICK_SECONDS / 2

    # Closing.

    def note_timeout(self) -> None:
        self.is_stuck = self._lock.locked()

    def retire(self) -> None:
        """Close once it has no holds. To close now would free jobs that are still being handled."""
        threading.Thread(
            target=self._close_when_unused, name="batchsender-old", daemon=True
        ).start()

    def _close_when_unused(self) -> None:
        while not self.is_closed:
            time.sleep(TICK_SECONDS)
            with self._lock:
                if not self.holds:
                    self.is_closed = True
                    self._drop()

    def close(self) -> None:
        self.is_closed = True
        if self.is_stuck and (stuck := self._socket):
            with suppress(OSError):  # This wakes the thread that has the lock.
                stuck.shutdown(socket.SHUT_RDWR)
        with self._lock:
            self.hang_up()

    def hang_up(self) -> None:
        """Put back every job that it has reserved, in its old place."""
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


def _size_in(line: bytes) -> int:
    """Of the data after an OK, with its line break."""
    if not line.startswith(b"OK "):
        raise greenstalk.UnknownResponseError(line, [])
    return int(line[3:]) + 2
