"""`occfm run` in a process that is forked from a warm one, which saves seconds of CPU for each kill."""

import itertools
import multiprocessing
import os
import sys
from multiprocessing import forkserver

from occfm_worker.commands.main import main
from tests.support.deployment import RunningWorker
from tests.support.waiting import free_port

_NUMBERS = itertools.count()
_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["tests.chaos.warm"])


def start_warming():
    """Only saves time: the first worker would otherwise wait for all of it."""
    forkserver.ensure_running()


class ForkedWorker(RunningWorker):
    def __init__(self, config, *flags):
        self.port = free_port()
        self.log = config.with_name(f"worker-{next(_NUMBERS):04}.log")
        self.log.touch()
        arguments = ["run", f"--config={config}", f"--set=metrics.port={self.port}", *flags]
        self.process = _Fork(arguments, self.log)


class _Fork:
    """As much of `subprocess.Popen` as a `RunningWorker` uses."""

    def __init__(self, arguments, log):
        self._process = _FORKS.Process(target=_run, args=(arguments, log), daemon=True)
        self._process.start()
        self.kill = self._process.kill

    def poll(self):
        return self._process.exitcode

    returncode = property(poll)

    def wait(self, timeout=None):
        self._process.join(timeout)
        return self.poll()

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self._process.pid, number)


class ForkedCommand(_Fork):
    def __init__(self, config, *arguments):
        self._log = config.with_name(f"command-{next(_NUMBERS):04}.log")
        self._log.touch()
        super().__init__([*map(str, arguments), f"--config={config}"], self._log)

    def output(self):
        return self._log.read_text(errors="replace")


def _run(arguments, log):
    with log.open("a") as file:
        for descriptor in (1, 2):
            os.dup2(file.fileno(), descriptor)
    sys.argv = ["occfm", *arguments]
    main()
