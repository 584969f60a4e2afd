"""Named places where crash tests kill the process.

`TRUEUP_FAILPOINT=name:3` sends SIGKILL the third time that `name` is reached.
"""

import itertools
import os
import signal

_NAME, _, _COUNT = os.environ.get("TRUEUP_FAILPOINT", "").partition(":")
_passes = itertools.count(1)


def failpoint(name: str) -> None:
    if name == _NAME and next(_passes) == int(_COUNT or 1):
        os.kill(os.getpid(), signal.SIGKILL)
