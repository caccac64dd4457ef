"""`beanstalk://host:port`: a channel is the tube of the same name."""

from .driver import BeanstalkDriver

__all__ = ["BeanstalkDriver"]
