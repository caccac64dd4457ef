"""Which of many tubes have a job ready. Everything here blocks.

To watch them all and reserve would take one command, but a reservation counts as an attempt. So
this reads statistics, and only of those tubes that may have changed.
"""

from .link import BeanstalkLink

#: While these stay the same on a server, no job has been put, kicked or come to the end of a delay.
_COUNTERS = (
    "id",
    "total-jobs",
    "current-jobs-delayed",
    "current-jobs-buried",
    "cmd-release",
    "cmd-bury",
)


class Lookout:
    """Owns what is known of the tubes that had nothing ready or reserved."""

    def __init__(self) -> None:
        self._counters: list[object] = []
        self._quiet: set[str] = set()

    def glance(self, link: BeanstalkLink, tubes: list[str]) -> list[str]:
        with link.connected():
            stats = dict(link.client.stats())
            if not stats["current-jobs-ready"]:
                return []
            counters = [stats[name] for name in _COUNTERS]
            quiet = self._quiet if counters == self._counters else set()
            unknown = [tube for tube in tubes if tube not in quiet]
            if len(unknown) > 1:  # A tube vanishes when it is empty, so one list rules out most.
                existing = set(link.client.tubes())
                quiet.update(tube for tube in unknown if tube not in existing)
                unknown = [tube for tube in unknown if tube in existing]
            ready = []
            for tube, text in zip(unknown, link.tube_stats(unknown), strict=True):
                if text and b"\ncurrent-jobs-ready: 0\n" not in text:
                    if b"\npause: 0\n" in text:
                        ready.append(tube)
                elif not text or b"\ncurrent-jobs-reserved: 0\n" in text:
                    quiet.add(tube)
            self._counters, self._quiet = counters, quiet
            return ready
