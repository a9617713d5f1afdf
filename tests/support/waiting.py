import random
import socket
import time
from contextlib import suppress


def wait_for(condition, what, timeout=120.0, every=0.05):
    """The first truthy value of `condition()`. The deadline is generous: it only ends a hung test."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout:.0f} s for {what}")
        time.sleep(every)
    return value


def free_port():
    """One below the ports that outgoing connections get, so that none takes it before its server binds it."""
    while True:
        with socket.socket() as listener, suppress(OSError):
            listener.bind(("127.0.0.1", random.SystemRandom().randrange(20_000, 32_768)))
            return listener.getsockname()[1]
