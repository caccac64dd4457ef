"""How a process that may be killed reports to the campaign."""

import json
import os
import sys


def tell(*event):
    """One short write to a pipe: SIGKILL can neither tear it nor take it back."""
    os.write(sys.stdout.fileno(), json.dumps(event).encode() + b"\n")
