"""A small file system that can really be filled, or mounted read-only: mode bits would not stop root.

It is a tmpfs in a mount namespace of its own, held by one shell. Others reach it through that shell's
/proc entry, so it needs no privilege, and is gone when the shell ends.
"""

import errno
import shlex
import shutil
import subprocess
from pathlib import Path

from tests.support.waiting import wait_for

_UNSHARE = ["unshare", "--user", "--map-root-user", "--mount"]


def why_no_volume():
    try:
        subprocess.run([*_UNSHARE, "true"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        return "needs Linux with user namespaces: `unshare --user --map-root-user --mount true` fails"
    return None


class Volume:
    def __init__(self, mount_point, megabytes=1024):
        mount_point.mkdir()
        self._mount_point = shlex.quote(str(mount_point))
        self._shell = subprocess.Popen(
            [*_UNSHARE, "sh"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
        )
        self._size = f"size={megabytes}m"
        assert self._mount(f"-t tmpfs -o {self._size} tmpfs"), "could not mount a tmpfs"
        self.path = Path(f"/proc/{self._shell.pid}/root{mount_point.resolve()}")

    def fill(self):
        # Shrinking it first leaves little to write. That fails, harmlessly, if a file has grown meanwhile.
        self._mount(f"-o remount,size={shutil.disk_usage(self.path).used + 4096}")
        with (self.path / "ballast").open("ab", buffering=0) as ballast:
            try:
                while True:
                    ballast.write(bytes(1 << 20))
            except OSError as error:
                if error.errno != errno.ENOSPC:
                    raise

    def protect(self):
        wait_for(lambda: self._mount("-o remount,ro"), "a moment with no file open for writing")

    def mend(self):
        assert self._mount("-o remount,rw")
        # Filling again and again can grow the ballast past the usual size, so it must go first.
        (self.path / "ballast").unlink(missing_ok=True)
        assert self._mount(f"-o remount,{self._size}")

    def _mount(self, arguments):
        print(f"mount --no-mtab {arguments} {self._mount_point}; echo $?", file=self._shell.stdin, flush=True)
        return self._shell.stdout.readline() == "0\n"

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._shell.communicate()
