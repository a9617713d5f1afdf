import socket
import time


def wait_for(condition, what, timeout=120.0, every=0.05):
    """The first truthy value of `condition()`. The deadline is generous: it only ends a hung test."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout:.0f} s for {what}")
        time.sleep(every)
    return value


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]
