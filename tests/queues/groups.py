from batchsender.jobs import Jobs, chain, group

from ..jobs.support import work


async def squares_from_a_group(queue, count):
    """Run a chain with a group on that queue. Return what each run of its last step was given."""
    jobs, given = Jobs(queue), []
    square = jobs.job(lambda number: number * number, name="square")
    collect = jobs.job(lambda squares: given.append(squares), name="collect")
    await chain(group(*map(square.bind, range(count))), collect.bind()).dispatch()
    await work(jobs)
    jobs.close()
    return given
