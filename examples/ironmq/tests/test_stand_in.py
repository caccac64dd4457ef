"""The vendor's client checks the stand-in, so that the driver is not its only reader.

This confirms paths, methods and the fields that the client knows. It cannot confirm how IronMQ
behaves. The list of queues is left out, because the client's `queues()` fails on Python 3.
"""

import pytest
from requests import HTTPError

DAY = 86400


@pytest.fixture
def orders(vendor):
    queue = vendor.queue("orders")
    queue.post("a", "b")
    return queue


def bodies(reply):
    return [each["body"] for each in reply["messages"]]


def test_messages_are_posted_reserved_and_deleted(vendor):
    queue = vendor.queue("new")
    ids = queue.post("a", "é", "c")["ids"]
    reserved = queue.reserve(max=2)
    assert [each["id"] for each in reserved["messages"]] == ids[:2]
    assert (bodies(reserved), bodies(queue.peek(10)), queue.size()) == (["a", "é"], ["c"], 3)
    queue.delete_multiple(messages=reserved)
    assert queue.size() == 1


def test_a_reservation_times_out(orders, clock):
    stale = orders.reserve(timeout=30)
    clock.now += 30
    with pytest.raises(HTTPError, match="403"):
        orders.delete_multiple(messages=stale)
    [again] = orders.reserve()["messages"]
    assert (again["body"], again["reserved_count"]) == ("a", 2)


def test_a_touch_replaces_the_reservation(orders, clock):
    [message] = orders.reserve(timeout=30)["messages"]
    touched = orders.touch(message["id"], message["reservation_id"], timeout=100)
    clock.now += 99
    assert bodies(orders.peek(10)) == ["b"]
    with pytest.raises(HTTPError, match="403"):
        orders.release(message["id"], message["reservation_id"])
    orders.release(message["id"], touched["reservation_id"])
    assert bodies(orders.peek(10)) == ["a", "b"]


def test_a_post_and_a_release_can_delay(orders, clock):
    [message] = orders.reserve()["messages"]
    orders.release(message["id"], message["reservation_id"], delay=5)
    orders.post({"body": "c", "delay": 5})
    assert bodies(orders.peek(10)) == ["b"]
    clock.now += 5
    assert bodies(orders.peek(10)) == ["a", "b", "c"]


def test_a_delete_with_an_empty_body_clears_the_queue(orders):
    orders.clear()
    assert orders.size() == 0


def test_messages_expire_after_a_week_unless_the_queue_says_otherwise(vendor, orders, clock):
    vendor.create_queue("kept", {"message_expiration": 8 * DAY})
    kept = vendor.queue("kept")
    kept.post("a")
    clock.now += 7 * DAY
    assert (orders.size(), kept.size()) == (0, 1)
    assert kept.update({"message_expiration": DAY})["message_expiration"] == DAY


def test_what_passes_a_limit_is_refused(orders):
    for request in (
        lambda: orders.reserve(timeout=29),
        lambda: orders.reserve(timeout=30.5),
        lambda: orders.reserve(max=101),
        lambda: orders.post({"body": "a", "delay": 7 * DAY + 1}),
        lambda: orders.post("x" * 40_000, "x" * 40_000),
        lambda: orders.delete_multiple(ids=["1"] * 101),
    ):
        with pytest.raises(HTTPError, match="400"):
            request()
    assert bodies(orders.peek(10)) == ["a", "b"]


def test_a_missing_queue_is_not_found(vendor):
    with pytest.raises(HTTPError, match="404"):
        vendor.queue("missing").reserve()
