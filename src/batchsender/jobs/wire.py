"""A job as it is stored: JSON that names a registered function, and never says what to import."""

from typing import Annotated, Any

import msgspec

from .._core.errors import InvalidMessage
from .deploys import NotDeployed

VERSION = 1

Seconds = Annotated[float, msgspec.Meta(ge=0)]


class Options(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """The checked form of `JobOptions`. None means the default."""

    channel: Annotated[str, msgspec.Meta(min_length=1)] | None = None
    queue: str | None = None
    delay: Seconds | None = None
    priority: int | None = None
    ttl: Seconds | None = None
    timeout: Annotated[float, msgspec.Meta(gt=0)] | None = None
    tries: Annotated[int, msgspec.Meta(ge=1)] | None = None
    headers: dict[str, Any] | None = None
    hooks: tuple[str, ...] = ()
    unique: Annotated[str, msgspec.Meta(min_length=1)] | None = None


NO_OPTIONS = Options()


class Step(msgspec.Struct, frozen=True, omit_defaults=True):
    """One call of a job, with its arguments as JSON."""

    job: str
    args: dict[str, msgspec.Raw] = {}
    #: The parameter that gets the result of the step before.
    takes: str | None = None
    options: Options = NO_OPTIONS

    def given(self, result: msgspec.Raw) -> "Step":
        """The step, with that for the argument that was left open, if one was."""
        if self.takes is None:
            return self
        return Step(self.job, {**self.args, self.takes: result}, None, self.options)


#: One link of a chain. A list is a group.
Stage = Step | list[Step]


def steps_of(stage: Stage) -> list[Step]:
    return stage if isinstance(stage, list) else [stage]


def takers_of(stage: Stage) -> list[tuple[str, str]]:
    """Each job that takes the result of the stage before, with its parameter."""
    return sorted({(step.job, step.takes) for step in steps_of(stage) if step.takes})


class SharedRest(msgspec.Struct, frozen=True, omit_defaults=True):
    """For the members of a group, in place of a rest that is too large for each to carry.

    The first member carries it, and passes it on with its result to whichever finishes last.
    """

    #: The number of stages.
    length: int
    #: See `takers_of`. A member checks its result against these.
    takers: list[tuple[str, str]] = []
    #: Empty for all but the first member.
    stages: list[Stage] = []


class ChainPosition(msgspec.Struct, frozen=True, omit_defaults=True):
    """Where in its chain a job stands. It carries all that follows, so a retry resumes there."""

    id: str
    #: The first is 1.
    step: int
    rest: list[Stage] | SharedRest = []
    on_failure: Step | None = None
    #: In a group, the job's number from 0 and the group's size.
    member: tuple[int, int] | None = None

    @property
    def last_step(self) -> int:
        rest = self.rest
        return self.step + (rest.length if isinstance(rest, SharedRest) else len(rest))


class StoredJob(msgspec.Struct, omit_defaults=True):
    """The payload of a job's message."""

    version: int
    job: str
    args: dict[str, msgspec.Raw]
    transaction_id: str
    tries: Annotated[int, msgspec.Meta(ge=1)] | None = None
    timeout: Annotated[float, msgspec.Meta(gt=0)] | None = None
    chain: ChainPosition | None = None
    failure: "Failure | None" = None
    #: The names of the hooks that this dispatch has chosen.
    hooks: tuple[str, ...] = ()


class Failure(msgspec.Struct, frozen=True):
    """Describes the step of a chain that was set aside, for the chain's `on_failure` job."""

    #: The step's position in the chain, counted from 1.
    step: int
    #: The name of the job that failed.
    job: str
    #: The id of the message that is set aside.
    id: str
    error: str


class _AnyJobVersion(msgspec.Struct):
    """The fields that every version has, which tell a newer job from something that is no job."""

    version: int
    job: Any


_decode = msgspec.json.Decoder(StoredJob).decode


def read_job(body: bytes) -> StoredJob:
    try:
        job = _decode(body)
        if (version := job.version) == VERSION:
            return job
    except (ValueError, RecursionError) as error:
        try:
            version = msgspec.json.decode(body, type=_AnyJobVersion).version
        except (ValueError, RecursionError):
            version = VERSION
        if version == VERSION:
            raise InvalidMessage(f"it is not a job: {error}") from None
    raise NotDeployed(f"job format {version} is not known to the batchsender in this worker")
