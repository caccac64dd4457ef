"""Background jobs: a job is a message, and the runner of jobs is a worker's handler."""

from .context import Failure, JobRejected, RunningJob, current_job
from .flow import Chain, Group, chain, group
from .job import PREVIOUS, BoundJob, Job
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
    "RunningJob",
    "chain",
    "current_job",
    "group",
]
