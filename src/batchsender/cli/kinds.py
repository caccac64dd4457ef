"""Tells what a worker can run from what only looks like it.

Almost anything callable would accept a list of messages and return, and the worker would then
remove them all as handled. So a doubtful target is refused before anything is leased.
"""

import inspect
import sys
from functools import partial
from types import ModuleType, UnionType
from typing import Annotated, Any, Union, cast, get_args, get_origin, is_typeddict

from .._core.blocking.sender import BlockingSender
from .._core.errors import ConfigurationError, DestinationError
from .._core.handler import MessageHandler
from .._core.message import Message
from .._core.runtime.adapters import GlobalMessageHandler, check_function
from .._core.sender import QueueMessageSender
from .._core.typed_channel import ChannelView
from ..jobs import Job, Jobs
from ..jobs.job import Dispatchable
from ..queues import Queue, Worker

_CHOICES = "name a Jobs, a Worker, a handler, or a function of a list of messages"
_CALL_IT = "call it in its module and name the result"
_SENDERS = (QueueMessageSender, BlockingSender, ChannelView)
_OUR_OWN = (Jobs, Job, Dispatchable, Worker, Queue, *_SENDERS)


def as_handler(found: Any, target: str) -> MessageHandler:
    """Raises ConfigurationError, with the remedy, unless it is a handler or a function for one."""
    fault = _fault_of_its_kind(found, target.partition(":")[0])
    if fault is None and hasattr(found, "send_batch"):
        return cast(MessageHandler, found)
    if fault := fault or _fault_of_its_signature(found):
        raise ConfigurationError(f"{target} {fault}")
    return _NamedFunction(found, target)


class _NamedFunction(GlobalMessageHandler):
    """Keeps the messages if the function turns out to be a factory, which its signature hid."""

    def __init__(self, action: Any, target: str) -> None:
        check_function(target, action)  # The base class's check would call it "action".
        super().__init__(action)
        self._target = target

    def _read_answer(self, returned: object) -> object:
        if isinstance(returned, Jobs | Worker) or hasattr(returned, "send_batch"):
            kind = type(returned).__name__
            raise DestinationError(f"{self._target} is no handler, but makes a {kind}; {_CALL_IT}")
        return super()._read_answer(returned)


def _fault_of_its_kind(found: Any, module: str) -> str | None:
    if isinstance(found, Queue):
        return (
            "is a queue, which handles nothing; name a handler, and give the queue as --url. "
            "To forward messages to it, name a Worker that has it as its handler"
        )
    if isinstance(found, _SENDERS):
        return "is a sender, which takes nothing from a queue; name its handler"
    if isinstance(found, type):
        return f"is a class; make an instance of it in {module}, and name that"
    if isinstance(found, ModuleType):
        return f"is a module; {_CHOICES} in it"
    inner = inspect.unwrap(found.func if isinstance(found, partial) else found, stop=_is_our_own)
    owner = inner.__self__ if inspect.ismethod(inner) else inner
    registries = {n: v for n, v in vars(sys.modules[module]).items() if isinstance(v, Jobs)}
    homes = [f"{module}:{name}" for name, jobs in registries.items() if _is_in(jobs, owner)]
    if homes or isinstance(owner, Job | Dispatchable):
        what = "a job with its arguments" if isinstance(owner, Dispatchable) else "a single job"
        return f"is {what}; name the Jobs that it belongs to" + "".join(f", {h}" for h in homes[:1])
    if _is_our_own(owner):
        return f"is a method of a {type(owner).__name__}; {_CHOICES}"
    return None


def _is_our_own(thing: object) -> bool:
    return isinstance(getattr(thing, "__self__", thing), _OUR_OWN)


def _is_in(jobs: Jobs, thing: object) -> bool:
    if isinstance(thing, Job | Dispatchable):
        return thing._dispatcher is jobs._dispatcher
    return any(job.function is thing for job in jobs._registered.values())


def _fault_of_its_signature(found: Any) -> str | None:
    if not callable(found):
        return f"is of type {type(found).__name__}; {_CHOICES}"
    try:
        signature = inspect.signature(found)
    except ValueError:
        return None  # It is built in, and does not say.
    try:
        [name] = signature.bind([]).arguments
    except TypeError:
        return f"must take one argument, a list of messages; if it makes a worker, {_CALL_IT}"
    if signature.return_annotation in (Jobs, Worker, "Jobs", "Worker"):
        return f"makes a worker, and handles no messages; {_CALL_IT}"
    parameter = signature.parameters[name]
    hint = _resolved(parameter.annotation, found)
    if not _admits_a_batch(hint):
        return (
            f"takes {name}: {inspect.formatannotation(hint)}, but would get a list of messages; "
            "have it take a list[Message], or register it as a job and name the Jobs"
        )
    is_known_to_want_them = hint is not Any or name == "messages"
    if parameter.default is not parameter.empty and not is_known_to_want_them:
        return (
            f"does not need its argument {name!r}, so it may not be a handler; remove the default, "
            f"or if it makes a worker, {_CALL_IT}"
        )
    return None


def _resolved(annotation: Any, function: Any) -> Any:
    """Any, for an annotation that is missing or that names what only a type checker imports."""
    if not isinstance(annotation, str):
        return Any if annotation is inspect.Parameter.empty else annotation
    try:
        signature = inspect.signature(function, eval_str=True)
    except Exception:
        return Any
    return next(iter(signature.parameters.values())).annotation


def _admits_a_batch(hint: Any) -> bool:
    for option in _options_of(hint):
        items = get_args(option)[:1]
        if items and any(_admits(each, Message) for each in _options_of(items[0])):
            if _admits(option, list) or _admits(option, tuple):
                return True
        elif not items and _admits(option, list):
            return True
    return False


def _options_of(hint: Any) -> list[Any]:
    if get_origin(hint) is Annotated:
        return _options_of(get_args(hint)[0])
    if get_origin(hint) in (Union, UnionType):
        return [option for each in get_args(hint) for option in _options_of(each)]
    return [hint]


def _admits(hint: Any, kind: type) -> bool:
    """False only where the annotation certainly rules that class out."""
    try:
        return hint is Any or issubclass(kind, get_origin(hint) or hint)
    except TypeError:  # It is a type variable, a protocol or the like.
        return not is_typeddict(hint)
