from collections.abc import Collection, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from ..._core.handler import MessageHandler
from ..job import Job
from ..registry import Jobs


@dataclass(frozen=True, repr=False)  # a repr would show the URL's password
class MessageRoute:
    """Hands the messages that match `pattern` to `to`. A `Router` checks it.

    `to` is a job, a queue or other handler, or any URL that `batchsender send` takes. With
    `job`, which is a name, it is a Jobs. `channel`, `job` and an HTTP URL may use the parts.
    With an HTTP URL, `reply_job` is dispatched with a `RouteReply` for each request that succeeds.
    """

    id: str
    pattern: str
    to: str | Job[..., Any] | Jobs | MessageHandler
    _: KW_ONLY
    description: str = ""
    channel: str | None = None  # at the target; by default the message's own
    job: str | None = None
    options: Mapping[str, Any] = field(default_factory=dict)  # for a URL's handler or driver
    drop_headers: bool = False
    timeout: float = 30  # for one request to the target
    reply_job: Job[..., Any] | None = None
    reply_statuses: Collection[int] = ()  # that also end a message and go to `reply_job`

    def __repr__(self) -> str:
        return f"<MessageRoute {self.id!r}>"
