"""Fills numba's cache on disk, which all processes share."""

import os
import subprocess
import tempfile
from contextlib import contextmanager

from tests.support.deployment import OCCFM


@contextmanager
def compiling_kernels():
    """Runs the demo while the block runs. It compiles what most tests need, in two processes.

    Its failure is left for the tests to report.
    """
    with (
        tempfile.TemporaryDirectory() as scratch,
        subprocess.Popen(
            [*OCCFM, "demo", "--events", "1000"],
            env=os.environ | {"TMPDIR": scratch},
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        ) as demo,
    ):
        try:
            yield
            demo.wait(900)
        finally:
            demo.kill()
