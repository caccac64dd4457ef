"""What the exit codes mean."""

from enum import IntEnum


class Exit(IntEnum):
    DONE = 0
    INCOMPLETE = 1
    MISUSE = 2
    UNREACHABLE = 3
    UNSUPPORTED = 4
    INTERRUPTED = 130
    CLOSED_PIPE = 141
    TERMINATED = 143


EXPLANATION = """\b
Exit codes:
    0  done, or a worker stopped cleanly
    1  not all was done: a bad line, an unknown id, a purge declined, a failed sync:// job
    2  a wrong option, configuration, file or import, or no such queue; nothing was done
    3  the queue or destination is down, or refuses
    4  this kind of queue cannot do that
  130  cut short by Ctrl-C (143: by SIGTERM; 141: by a closed pipe)
"""
