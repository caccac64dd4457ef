from batchsender.jobs import Jobs

jobs = Jobs()
