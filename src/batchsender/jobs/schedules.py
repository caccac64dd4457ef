"""When a recurring job is due. Times are Unix times in whole milliseconds, which add exactly."""

from abc import ABC, abstractmethod
from datetime import UTC, datetime, timedelta, tzinfo
from functools import partial
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from .._core.errors import ConfigurationError, needs_extra
from ..queues.delivery import LONGEST_SECONDS


class Schedule(ABC):
    #: The same in every process that has this schedule.
    description: str

    @abstractmethod
    def tick_after(self, moment: int) -> int: ...


class Interval(Schedule):
    """Its ticks are the multiples of its length, so no restart can shift them."""

    def __init__(self, every: object) -> None:
        seconds = every.total_seconds() if isinstance(every, timedelta) else every
        if (
            isinstance(seconds, bool)
            or not isinstance(seconds, int | float)
            or not 0.001 <= seconds <= LONGEST_SECONDS
        ):
            raise ConfigurationError(
                f"{every=} is not valid; use seconds or a timedelta, from 0.001 s to 10 years"
            )
        self._length = round(seconds * 1000)
        self.description = f"every {self._length} ms"

    def tick_after(self, moment: int) -> int:
        return (moment // self._length + 1) * self._length


class Cron(Schedule):
    """cronsim reads it as Debian's cron does, also when the clocks change."""

    def __init__(self, cron: object, zone: tzinfo) -> None:
        with needs_extra("cron"):
            from cronsim import CronSim, CronSimError

        advice = "give minute, hour, day, month and weekday, as in '30 6 * * MON-FRI'"
        # Programs disagree on whether a sixth field is the seconds or the year.
        if not isinstance(cron, str) or len(cron.split()) != 5:
            raise ConfigurationError(f"{cron=} is not valid; {advice}")
        self._ticks_from = partial(CronSim, cron)
        self._zone = zone
        self.description = f"{' '.join(cron.upper().split())} in {zone}"
        try:
            next(self._ticks_from(datetime.now(zone)))
        except CronSimError as error:
            raise ConfigurationError(f"{cron=} is not valid ({error}); {advice}") from None
        except StopIteration:
            raise ConfigurationError(f"{cron=} never comes; check its day and month") from None

    def tick_after(self, moment: int) -> int:
        ticks = self._ticks_from(datetime.fromtimestamp(moment // 1000, self._zone))
        # In an hour that repeats, the first tick may be one from the first time round.
        return next(at for tick in ticks if (at := int(tick.timestamp()) * 1000) > moment)


def schedule_of(every: object, cron: object, timezone: object) -> Schedule | None:
    if every is not None and cron is not None:
        raise ConfigurationError("every and cron are both given; keep one")
    if cron is not None:
        return Cron(cron, _zone_of(timezone))
    if timezone is not None:
        raise ConfigurationError("timezone is only for cron; give cron too, or leave it out")
    return None if every is None else Interval(every)


def _zone_of(timezone: object) -> tzinfo:
    if timezone is None or isinstance(timezone, tzinfo):
        return timezone or UTC
    try:
        return ZoneInfo(str(timezone))
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise ConfigurationError(
            f"{timezone=} is not known; use a name such as 'Europe/Berlin', "
            "and install batchsender[cron], which has the zones"
        ) from None
