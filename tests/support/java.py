"""Apache's own jars, fetched once by Maven."""

import fcntl
import hashlib
import shutil
import subprocess
from pathlib import Path

CHECKOUT = Path(__file__).parents[2]
_POM = CHECKOUT / "tests" / "kafka" / "pom.xml"
_COPY_JARS = "org.apache.maven.plugins:maven-dependency-plugin:3.8.1:copy-dependencies"

# These processes are short-lived and share few cores with the tests, so they skip the optimising compiler.
LIGHT_JVM = ("-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-Xshare:auto", "-XX:-UsePerfData")


def why_no_java():
    """The reason to skip a test that needs Java, or None."""
    missing = [program for program in ("java", "mvn") if not shutil.which(program)]
    return f"needs Java 17 and Maven: {' and '.join(missing)} not on PATH" if missing else None


def classpath():
    """Apache Kafka and Apache Avro, with their dependencies."""
    folder = CHECKOUT / ".cache" / "jars" / hashlib.sha256(_POM.read_bytes()).hexdigest()[:16]
    folder.parent.mkdir(parents=True, exist_ok=True)
    with (folder.parent / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            partial = folder.with_suffix(".partial")
            shutil.rmtree(partial, ignore_errors=True)
            run_to_end(["mvn", "-B", "-q", "-f", _POM, _COPY_JARS, f"-DoutputDirectory={partial}"])
            partial.rename(folder)
    return str(folder / "*")


def run_to_end(command):
    done = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL, timeout=600)
    if done.returncode:
        raise RuntimeError(f"{command[0]} failed:\n{done.stdout[-3000:]}{done.stderr[-3000:]}")
    return done.stdout
