"""Django's own test runner runs these, on PostgreSQL."""

import asyncio
import gc
import os
import time
from contextlib import closing, suppress
from dataclasses import dataclass

from anyio._backends._asyncio import _threadpool
from django.db import connection, models, transaction
from django.test import SimpleTestCase, TestCase, TransactionTestCase
from django.utils import translation
from django.utils.functional import SimpleLazyObject
from django.utils.safestring import SafeString, mark_safe

from batchsender import InvalidMessage
from batchsender.jobs import Jobs, chain
from tests.jobs.support import errors, work

from .notes.models import Note


def query(statement):
    with connection.cursor() as cursor:
        cursor.execute(statement)
        return cursor.fetchall()


OTHERS = """FROM pg_stat_activity WHERE datname = current_database()
            AND backend_type = 'client backend' AND pid <> pg_backend_pid()"""
_threadpool.max_idle_time = 0.3  # Or a thread would end only after ten idle seconds.

CUT = "SELECT pg_terminate_backend(pg_backend_pid())"


def write(text: str = "note"):
    Note.objects.create(text=text)


async def write_async(text: str = "note"):
    await Note.objects.acreate(text=text)


def cut():
    query(CUT)


async def cut_async():
    [_ async for _ in Note.objects.raw(CUT)]


def texts():
    return list(Note.objects.order_by("pk").values_list("text", flat=True))


class WithJobs:
    url = "memory://"

    def setUp(self):
        self.jobs = self.enterContext(closing(Jobs(self.url)))

    def job(self, function, **options):
        return self.jobs.job(function, **{"tries": 1, **options})


class InAWorker(WithJobs, TransactionTestCase):
    def tearDown(self):
        """The next test may get the same threads."""
        query(f"SELECT pg_terminate_backend(pid) {OTHERS}")

    def work(self, concurrency=1):
        """Return the errors of the jobs that failed."""

        async def run():
            await work(self.jobs, concurrency=concurrency)
            return await errors(self.jobs)

        return asyncio.run(run())

    def test_a_cut_connection_fails_only_its_own_job(self):
        self.job(cut).dispatch_blocking()
        self.job(write).dispatch_blocking()
        self.assertEqual((len(self.work()), texts()), (1, ["note"]))

    def test_a_cut_connection_of_the_async_orm_fails_only_its_own_job(self):
        self.job(cut_async).dispatch_blocking()
        self.job(write_async).dispatch_blocking()
        self.assertEqual((len(self.work()), texts()), (1, ["note"]))

    def test_a_connection_that_was_cut_while_idle_costs_no_try(self):
        def cut_from_outside():
            [[own]] = query("SELECT pg_backend_pid()")
            with closing(connection.copy()) as other:
                other.cursor().execute("SELECT pg_terminate_backend(%s, 5000)", [own])

        self.job(cut_from_outside).dispatch_blocking()
        self.job(write).dispatch_blocking()
        self.assertEqual((self.work(), texts()), ([], ["note"]))

    def test_an_after_hook_can_record_that_the_connection_was_cut(self):
        async def record_async(job):
            await write_async("async")

        self.job(cut, after=[lambda job: write("plain")]).dispatch_blocking()
        self.job(cut_async, after=[record_async]).dispatch_blocking()
        self.assertEqual((len(self.work()), texts()), (2, ["plain", "async"]))

    def test_a_hook_of_the_other_kind_gets_a_fresh_connection_too(self):
        async def cut_and_write_async(job):
            await (write_async("async") if job.headers else cut_async())

        def cut_and_write(job):
            return write("plain") if job.headers else cut()

        async def idle():
            pass

        plain = self.job(lambda: None, name="plain", before=[cut_and_write_async])
        for job in (plain, self.job(idle, before=[cut_and_write])):
            job.dispatch_blocking()
            job.options(headers={"writes": True}).dispatch_blocking()
        with self.assertLogs("batchsender.jobs", "ERROR"):
            self.assertEqual((self.work(), texts()), ([], ["async", "plain"]))

    def test_a_transaction_that_is_left_open_does_not_swallow_the_next_job(self):
        def leave_open():
            transaction.atomic().__enter__()
            write("lost")

        self.job(leave_open).dispatch_blocking()
        self.job(write).dispatch_blocking()
        with self.assertLogs("batchsender.jobs", "WARNING"):
            self.assertEqual((self.work(), texts()), ([], ["note"]))

    def test_conn_max_age_says_whether_a_connection_is_kept(self):
        seen = []
        look = self.job(lambda: seen.extend(query("SELECT pg_backend_pid()")), name="look")
        for age, count in ((0, 2), (None, 1)):
            seen.clear()
            connection.settings_dict["CONN_MAX_AGE"] = age
            look.dispatch_blocking()
            look.dispatch_blocking()
            self.work()
            self.assertEqual(len(set(seen)), count)

    def test_threads_that_end_leave_no_connection(self):
        gc.disable()  # It would close them some day.
        self.addCleanup(gc.enable)
        for job in (self.job(write), self.job(write_async)) * 3:
            job.dispatch_blocking()
        self.assertEqual((self.work(concurrency=3), len(texts())), ([], 6))
        deadline = time.monotonic() + 5
        while query(f"SELECT pid {OTHERS}") and time.monotonic() < deadline:
            time.sleep(0.01)
        self.assertEqual(query(f"SELECT pid {OTHERS}"), [])

    def test_one_async_jobs_slow_query_does_not_hold_up_another(self):
        async def wait_for_the_lock():
            [_ async for _ in Note.objects.raw("SELECT 1 AS id, pg_advisory_lock(7)")]

        async def end_the_holder():
            await asyncio.sleep(0.1)
            [_ async for _ in Note.objects.raw(f"SELECT 1 AS id, pg_terminate_backend({pid})")]

        with closing(connection.copy()) as holder, holder.cursor() as cursor:
            cursor.execute("SELECT pg_backend_pid(), pg_advisory_lock(7)")
            pid = cursor.fetchone()[0]
            self.job(wait_for_the_lock, timeout=5).dispatch_blocking()
            self.job(end_the_holder, timeout=5).dispatch_blocking()
            self.assertEqual(self.work(concurrency=2), [])

    def test_a_query_that_outlasts_its_timeout_is_not_run_beside_its_retry(self):
        running = []

        async def slow():
            sleepers = f"SELECT pid AS id {OTHERS} AND wait_event = 'PgSleep'"
            running.extend([each async for each in Note.objects.raw(sleepers)])
            [_ async for _ in Note.objects.raw("SELECT 1 AS id, pg_sleep(0.4)")]

        self.job(slow, timeout=0.15, tries=2).dispatch_blocking()
        [error] = self.work(concurrency=2)
        self.assertIn("TimeoutError", error)
        self.assertEqual(running, [])

    def dispatch_in_transactions(self, dispatch):
        """Commit one, roll one back, and roll a savepoint back."""
        with transaction.atomic():
            dispatch("committed")
            with suppress(KeyError), transaction.atomic():
                dispatch("in a savepoint")
                raise KeyError
            self.assertEqual((self.work(), texts()), ([], []))
        with suppress(KeyError), transaction.atomic():
            dispatch("rolled back")
            raise KeyError
        self.assertEqual((self.work(), texts()), ([], ["committed"]))

    def test_a_job_is_dispatched_on_commit(self):
        job = self.job(write)
        self.dispatch_in_transactions(
            lambda text: transaction.on_commit(job.bind(text).dispatch_blocking)
        )

    def test_a_job_is_written_in_the_transaction_itself(self):
        place = "{PGUSER}@{PGHOST}:{PGPORT}".format_map(os.environ)
        name = connection.settings_dict["NAME"]
        self.jobs.use(f"postgresql+psycopg://{place}/{name}?sslmode=disable")
        job = self.job(write).options(connection=connection)
        self.dispatch_in_transactions(job.dispatch_blocking)


class InATestCase(WithJobs, TestCase):
    """A note that was written on another connection would outlive its test, and fail the next."""

    url = "sync://"

    @classmethod
    def setUpTestData(cls):
        write("uncommitted")

    def setUp(self):
        super().setUp()
        self.seen = []

        def look(job=None):
            self.seen.append(Note.objects.count())

        async def look_async(job=None):
            self.seen.append(await Note.objects.acount())

        self.look, self.look_async = look, look_async
        self.both = chain(self.job(look).bind(), self.job(look_async).bind())

    def add_every_kind_of_hook(self):
        async def around_async(job):
            await self.look_async()
            yield

        self.jobs.before(self.look)
        self.jobs.around(around_async)
        self.jobs.after(self.look_async)

    def test_jobs_see_the_transaction_and_leave_it_open(self):
        self.both.dispatch_blocking()
        self.assertEqual((self.seen, texts()), ([1, 1], ["uncommitted"]))

    async def test_jobs_see_the_transaction_of_an_async_test(self):
        await self.both.dispatch()
        self.assertEqual(self.seen, [1, 1])

    def test_hooks_see_the_transaction(self):
        self.add_every_kind_of_hook()
        self.both.dispatch_blocking()
        self.assertEqual(self.seen, [1] * 8)

    async def test_hooks_see_the_transaction_of_an_async_test(self):
        self.add_every_kind_of_hook()
        await self.both.dispatch()
        self.assertEqual(self.seen, [1] * 8)

    def test_jobs_that_jobs_dispatch_see_the_transaction(self):
        async def inner():
            await self.both.dispatch()

        inner_job = self.job(inner)
        self.job(lambda: inner_job.dispatch_blocking(), name="outer").dispatch_blocking()
        self.assertEqual(self.seen, [1, 1])

    async def test_an_around_hook_rolls_a_failed_job_back(self):
        def fail():
            write()
            raise KeyError

        self.jobs.around(lambda job: transaction.atomic())
        with self.assertRaises(KeyError):
            await self.job(fail).dispatch()
        self.assertEqual(await Note.objects.acount(), 1)

    async def test_stop_iteration_does_not_hang_the_test(self):
        with self.assertRaisesRegex(RuntimeError, "StopIteration"):
            await self.job(lambda: next(iter(())), name="empty").dispatch()

    def test_captured_callbacks_run_the_jobs(self):
        with self.captureOnCommitCallbacks(execute=True):
            transaction.on_commit(self.both.dispatch_blocking)
            self.assertEqual(self.seen, [])
        self.assertEqual(self.seen, [1, 1])

    def test_a_job_with_a_connection_runs_at_once(self):
        self.job(write).options(connection=connection).dispatch_blocking()
        self.assertEqual(texts(), ["uncommitted", "note"])


class Colour(models.TextChoices):
    RED = "red", translation.gettext_lazy("Red")


class Size(models.IntegerChoices):
    SMALL = 1


@dataclass
class Mail:
    html: str


class Arguments(SimpleTestCase):
    def passed(self, kind, value):
        received = []

        def take(value: kind):
            received.append(value)

        Jobs("sync://").job(take).dispatch_blocking(value)
        return received[0]

    def test_djangos_values_arrive_equal(self):
        html, lazy = mark_safe("<p>"), translation.gettext_lazy("Yes")
        for kind, value, expected in [
            (str, html, "<p>"),
            (SafeString, html, html),
            (Mail, Mail(html), Mail("<p>")),
            (str, Colour.RED, "red"),
            (Colour, Colour.RED, Colour.RED),
            (int, Size.SMALL, 1),
            (Size, Size.SMALL, Size.SMALL),
            (str, lazy, "Ja"),
            (object, {html: [lazy, Size.SMALL], Colour.RED: 1}, {"<p>": ["Ja", 1], "red": 1}),
            (dict[str, int], {lazy: 1}, {"Ja": 1}),
        ]:
            with self.subTest(kind=kind, value=value), translation.override("de"):
                back = self.passed(kind, value)
                self.assertEqual((type(back), back), (type(expected), expected))

    def test_rows_are_refused_with_no_query(self):
        note = Note(pk=1, text="secret")
        for value in (
            note,
            [note],
            SimpleLazyObject(lambda: note),
            Note.objects.all(),
            Note.objects,
        ):
            with self.assertRaisesRegex(InvalidMessage, "'value' holds .* its primary key"):
                self.passed(Note, value)
