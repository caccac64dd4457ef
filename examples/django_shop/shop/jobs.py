"""The one Jobs of the project. Each app registers its own jobs with it, in its `jobs.py`."""

from batchsender.jobs import Jobs

jobs = Jobs()
