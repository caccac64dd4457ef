"""Background jobs: a job is a message, and the runner of jobs is a worker's handler.

`Jobs` is the registry, and joins the parts. A `Job` binds its arguments into a step. The
`Dispatcher` turns steps into messages and stores them in a queue. In a worker, the `Runner` reads
each message, the `Catalogue` makes an `Attempt` of it, and `Chains` dispatches the next step.
`wire` has the format.
"""

from .context import Failure, JobRejected, RetryLater, RunningJob, current_job
from .flow import Chain, Group, chain, group
from .job import PREVIOUS, BoundJob, Job
from .process import ProcessDied
from .registry import Jobs

__all__ = [
    "PREVIOUS",
    "BoundJob",
    "Chain",
    "Failure",
    "Group",
    "Job",
    "JobRejected",
    "Jobs",
    "ProcessDied",
    "RetryLater",
    "RunningJob",
    "chain",
    "current_job",
    "group",
]
