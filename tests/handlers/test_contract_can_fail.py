"""Each test of the handlers' contract catches a handler that breaks its promise."""

import inspect
import logging
import re
import socket
from contextlib import suppress

import anyio
import pytest

from batchsender import HandlerWrapper, MessageHandler
from batchsender.testing import HandlerContract

from ..support.helpers import run_program
from .test_contract import PASSWORD, Contract, OverHttp

TESTS = {name for name in dir(HandlerContract) if name.startswith("test_")}
CASES = []


def caught_by(test, saying):
    """Note that the test whose name has these words must fail for the handler, with that text."""
    [name] = [name for name in TESTS if test in name]

    def note(handler_type):
        CASES.append(pytest.param(handler_type, name, saying, id=f"{handler_type.__name__}-{test}"))
        return handler_type

    return note


class Broken(HandlerWrapper):
    """A working HTTP handler, for a subclass to spoil."""

    def __init__(self, inner, port):
        super().__init__(inner)
        self.port = port


class Altering(Broken):
    async def send_batch(self, messages, channel):
        copies = [message.copy() for message in messages]
        for copy in copies:
            self.alter(copy)
        assert await super().send_batch(copies, channel) == []
        return []


# Delivery


@caught_by("arrives_once", "never arrived")
class DropsTheLast(Broken):
    async def send_batch(self, messages, channel):
        return await super().send_batch(messages[:-1], channel)


@caught_by("arrives_once", r"assert \[")
class SendsTwice(Broken):
    async def send_batch(self, messages, channel):
        await super().send_batch(messages, channel)
        return await super().send_batch(messages, channel)


@caught_by("its_own_key", "user-1")
class DropsKeys(Altering):
    def alter(self, message):
        message.key = None


@caught_by("headers_arrive", "tenant")
class DropsHeaders(Altering):
    def alter(self, message):
        message.headers = None


@caught_by("at_once", "never arrived")
class SharesItsBatch(Broken):
    async def send_batch(self, messages, channel):
        self.batch = messages
        await anyio.sleep(0)
        return await super().send_batch(self.batch, channel)


@caught_by("fit_for_another", "tenant")
class ConsumesHeaders(Broken):
    async def send_batch(self, messages, channel):
        unsent = await super().send_batch(messages, channel)
        messages[0].headers = None
        return unsent


@caught_by("copies", "never arrived")
class KeepsThePayloadThatItChecked(Altering):
    def check(self, message):
        vars(self).setdefault("checked", {})[message.id] = message.payload

    def alter(self, message):
        message.payload = self.checked[message.id]


@caught_by("dead_letters", "not every message was sent")
class RefusesADeadLettersOptions(Broken):
    def check(self, message):
        assert "batchsender-ttl" not in (message.headers or {})


@caught_by("order", "a-0003")
class Reverses(Broken):
    async def send_batch(self, messages, channel):
        return await super().send_batch(messages[::-1], channel)


@caught_by("order", "b-0001")
class LetsOthersPassAFailure(Broken):
    async def send_batch(self, messages, channel):
        for message in messages:
            try:
                await super().send_batch([message], channel)
            except Exception:
                message.fail("it was refused")
        return [message for message in messages if message.verdict]


# Limits


@caught_by("invalid_messages", "DID NOT RAISE")
@caught_by("awkward", "not every message was sent")
class ChecksNothing(Broken):
    check = MessageHandler.check


@caught_by("largest_message", "not every message was sent")
class OverstatesItsMessageSize(Broken):
    async def send_batch(self, messages, channel):
        assert len(messages[0].payload) < self.max_message_bytes - 10
        return await super().send_batch(messages, channel)


@caught_by("batch_at_its_limits", "too many")
class OverstatesItsBatchSize(Broken):
    max_batch_messages = 11

    async def send_batch(self, messages, channel):
        assert len(messages) <= 10, "too many"
        return await super().send_batch(messages, channel)


# Opening and closing


@caught_by("does_not_connect", "1 == 0")
class ConnectsWhenMade(Broken):
    def __init__(self, inner, port):
        super().__init__(inner, port)
        with socket.create_connection(("127.0.0.1", port)) as connection:
            connection.shutdown(socket.SHUT_WR)
            connection.recv(1)


@caught_by("repeated", "no attribute 'client'")
class ClosesOnlyAfterAnOpen(Broken):
    async def open(self):
        self.client = self.inner

    async def aclose(self):
        await self.client.aclose()


@caught_by("no_connection_open", "still open")
class NeverCloses(Broken):
    async def aclose(self):
        pass


@caught_by("new_event_loop", "not every message was sent")
class KeepsItsFirstLoop(Broken):
    async def send_batch(self, messages, channel):
        loop = anyio.lowlevel.current_token()
        assert vars(self).setdefault("loop", loop) == loop
        return await super().send_batch(messages, channel)


@caught_by("forked_child", "no connection of its own")
class SharesItsSocketWithAChild(Broken):
    socket = None

    async def send_batch(self, messages, channel):
        self.socket = self.socket or socket.create_connection(("127.0.0.1", self.port))
        self.socket.sendall(b"POST / HTTP/1.1\r\nHost: h\r\nContent-Length: 2\r\n\r\n[]")
        await anyio.to_thread.run_sync(self.socket.recv, 1000)
        return []

    async def aclose(self):
        self.socket.close()


@caught_by("forked_child", "had to connect again")
class ReconnectsAfterAFork(Broken):
    """To the server, this looks as if the child had closed the parent's connection."""

    async def send_batch(self, messages, channel):
        if messages[0].payload == b"parent":
            await self.inner.aclose()
        return await super().send_batch(messages, channel)


@caught_by("closes_on_time", "aclose took more")
class WaitsForItsCallsAtTheClose(Broken):
    unanswered = 0

    async def send_batch(self, messages, channel):
        self.unanswered += 1
        unsent = await super().send_batch(messages, channel)
        self.unanswered -= 1
        return unsent

    async def aclose(self):
        if self.unanswered:
            self.unanswered = 0
            await anyio.sleep_forever()
        await super().aclose()


# Faults


@caught_by("failed_alone", r"in \[\]")
@caught_by("down_at_the_start", "counted a lost message as sent")
@caught_by("neither_retried", "counted a lost message as sent")
@caught_by("is_cut", "counted a lost message as sent")
class SwallowsErrors(Broken):
    async def send_batch(self, messages, channel):
        with suppress(Exception):
            await super().send_batch([each.copy() for each in messages], channel)
        return []


@caught_by("neither_retried", "isdisjoint")
class BlamesMessagesForAnOutage(Broken):
    async def send_batch(self, messages, channel):
        try:
            return await super().send_batch(messages, channel)
        except OSError:
            return [message.reject("it failed") for message in messages]


@caught_by("neither_retried", "it retries")
class Retries(Broken):
    async def send_batch(self, messages, channel):
        for _ in range(2):
            with suppress(OSError):
                return await super().send_batch(messages, channel)
        return messages


@caught_by("neither_retried", "m-000")
class Buffers(Broken):
    buffer = ()

    async def send_batch(self, messages, channel):
        self.buffer = [*self.buffer, *(each.copy() for each in messages)]
        await super().send_batch(self.buffer, channel)
        self.buffer = ()
        return []


@caught_by("call_that_gets_no_answer", "cancelling took more")
class ShieldsItsCalls(Broken):
    async def send_batch(self, messages, channel):
        with anyio.move_on_after(0.1, shield=True):
            return await super().send_batch(messages, channel)
        return messages


@caught_by("call_that_gets_no_answer", "did not recover")
class StaysBusyAfterACancellation(Broken):
    is_busy = False

    async def send_batch(self, messages, channel):
        if self.is_busy:
            return messages
        self.is_busy = True
        unsent = await super().send_batch(messages, channel)
        self.is_busy = False
        return unsent


@caught_by("open_that_gets_no_answer", "cancelling took more")
class ShieldsItsOpen(Broken):
    async def open(self):
        with anyio.CancelScope(shield=True):
            await anyio.sleep(0.1)


@caught_by("no_payload_or_credential", "private-text")
class LogsPayloads(Broken):
    async def send_batch(self, messages, channel):
        logging.getLogger("mine").warning("sending %s", messages[0].payload)
        return await super().send_batch(messages, channel)


@caught_by("no_payload_or_credential", PASSWORD)
class QuotesItsPassword(Broken):
    async def send_batch(self, messages, channel):
        try:
            return await super().send_batch(messages, channel)
        except OSError:
            raise OSError(f"cannot reach user:{PASSWORD}@host") from None


class TestBrokenHandlers(OverHttp, Contract):
    moment = 0.01
    read_lag = 0

    @pytest.fixture(autouse=True)
    def short_waits(self, saying):
        """Only a limit that the handler is meant to pass is short, so a slow machine is no harm."""
        if "took more" in saying or "still open" in saying:
            self.promptly = 0.02
        if "did not recover" in saying:
            self.patience = 0.5

    @pytest.fixture
    async def handler(self, handler_type, faults):
        inner = self.http_handler(faults.port)
        yield handler_type(inner, faults.port)
        await inner.aclose()

    @pytest.mark.parametrize(("handler_type", "name", "saying"), CASES)
    async def test_it_is_caught(self, rig, request, name, saying):
        test = getattr(super(), name)
        fixtures = map(request.getfixturevalue, inspect.signature(test).parameters)
        with pytest.raises((Exception, pytest.fail.Exception)) as caught:
            await test(*fixtures)
        assert re.search(saying, str(first_of(caught.value)))


for inherited in TESTS:
    setattr(TestBrokenHandlers, inherited, None)


def first_of(error):
    return first_of(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error


def test_every_test_of_the_contract_has_a_broken_handler():
    assert {case.values[1] for case in CASES} == TESTS


def test_a_name_that_lacks_does_not_know_is_refused():
    with pytest.raises(ValueError, match=r"\['header'\]; use .*'headers'"):
        type("TestMine", (HandlerContract,), {"lacks": frozenset({"header"})})


def test_only_the_suites_need_pytest():
    program = """
        import sys
        from batchsender.testing import FakeHandler, Faults, FaultyProxy, Received
        print("pytest" in sys.modules)
    """
    assert run_program(program).stdout == "False\n"
