from collections.abc import Collection, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from ..._core.handler import MessageHandler
from ..job import Job
from ..registry import Jobs


@dataclass(frozen=True, repr=False)  # a repr would show the URL's password
class MessageRoute:
    """A rule for a `Router`: hand the messages that match `pattern` to the target `to`.

    `channel`, `job` and an HTTP URL may use the parts that the pattern captures. The route is
    checked when the `Router` is made.
    """

    #: The route's name in errors. Each route of a router needs its own.
    id: str
    #: Matched against the message's `destination` header or, without that, its channel.
    pattern: str
    #: A job, a queue or other handler, or any URL that `batchsender send` takes. With `job`, it is
    #: a `Jobs`.
    to: str | Job[..., Any] | Jobs | MessageHandler
    _: KW_ONLY
    description: str = ""
    #: The channel at the target. By default it is the message's own.
    channel: str | None = None
    #: The name of the job to dispatch, when `to` is a `Jobs`.
    job: str | None = None
    #: Options for the handler or the driver of a URL.
    options: Mapping[str, Any] = field(default_factory=dict)
    #: Pass the message on without its headers.
    drop_headers: bool = False
    #: The time limit in seconds for one request to the target.
    timeout: float = 30
    #: With an HTTP URL, a job that is dispatched with a `RouteReply` for each successful request.
    reply_job: Job[..., Any] | None = None
    #: Other statuses that end a message as a success does, and go to `reply_job`.
    reply_statuses: Collection[int] = ()

    def __repr__(self) -> str:
        return f"<MessageRoute {self.id!r}>"
