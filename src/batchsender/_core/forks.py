"""A forked child inherits its parent's messages, locks and sockets, and may use none of them.

So each owner of such things registers a method that renews them. Python's fork hook calls those
methods. A host that forks in C, as uWSGI does, runs no hook. So the library also calls
`notice_a_fork` wherever a child could first use it.
"""

import logging
import os
import sys
import threading
from collections.abc import Callable
from types import MethodType
from typing import Any
from weakref import WeakValueDictionary

_owners: WeakValueDictionary[tuple[int, Callable[..., Any]], object] = WeakValueDictionary()
_inherited: list[object] = []

#: The process that the registered objects are fit for.
_renewed_in = os.getpid()
#: The process that has begun to renew them.
_renewing_in = _renewed_in
#: Each process has its own lock, since it may inherit its parent's while that is held.
_locks: dict[int, threading.RLock] = {}


def renew_after_fork(method: Callable[[], None]) -> None:
    """Have a bound method called in each forked child, before any sender works there.

    Unlike `os.register_at_fork`, this does not keep the method's object alive, and it also serves
    a fork that runs no hooks.
    """
    if not isinstance(method, MethodType):
        raise TypeError("renew_after_fork takes a bound method, such as self._reconnect")
    notice_a_fork()  # Otherwise an object that the child made would be renewed while in use.
    _owners[id(method.__self__), method.__func__] = method.__self__


def keep_inherited(thing: object) -> None:
    """Keep an object that a forked child has inherited from ever being garbage collected.

    Use it for a connection: closing that in the child would close it for the parent too.
    """
    _inherited.append(thing)


def has_an_unnoticed_fork() -> bool:
    return _renewed_in != os.getpid()


def notice_a_fork() -> None:
    """In a new child, renew what it inherited. Its other threads wait here until that is done."""
    global _renewed_in, _renewing_in
    pid = os.getpid()
    if pid == _renewed_in:
        return
    with _locks.setdefault(pid, threading.RLock()):
        if _renewing_in != pid:  # A method that renews may call this too.
            _renewing_in = pid
            try:
                _renew_all()
            finally:
                _renewed_in = pid
                _locks.clear()


def _renew_all() -> None:
    _forget_anyios_worker_threads()
    for (_, function), owner in list(_owners.items()):
        try:
            function(owner)
        except Exception:  # One handler's mistake must not leave the senders as they were.
            logging.getLogger("batchsender").exception("%r failed after a fork", function)


def _forget_anyios_worker_threads() -> None:
    """Run anyio's own fork hook, or it would give work to idle threads that the child lacks."""
    backend = sys.modules.get("anyio._backends._asyncio")
    if reset := getattr(backend, "_reset_threadpool_after_fork", None):
        reset()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=notice_a_fork)
