"""What every handler promises, as pytest tests."""

from .delivery import DeliveryTests
from .faults import FaultTests
from .lifecycle import LifecycleTests
from .limits import LimitTests


class HandlerContract(DeliveryTests, LimitTests, LifecycleTests, FaultTests):
    """A pytest suite that checks everything a handler must do.

    Subclass it as `TestSomething`, and define the fixtures `handler`, `received` and `faults`. The
    other fixtures and the attributes have defaults, which a subclass may override.
    """
