"""Kafka, Avro and Apicurio Registry, fetched once by Maven."""

import fcntl
import hashlib
import shutil
import subprocess
from pathlib import Path

CHECKOUT = Path(__file__).parents[2]
_POM = CHECKOUT / "tests" / "kafka" / "pom.xml"
_PLUGIN = "org.apache.maven.plugins:maven-dependency-plugin:3.8.1"
_APICURIO = "2.3.1.Final"

# These processes are short-lived and share few cores with the tests, so they skip the optimising compiler.
LIGHT_JVM = ("-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-Xshare:auto", "-XX:-UsePerfData")


def why_no_java():
    """The reason to skip a test that needs Java, or None."""
    missing = [program for program in ("java", "mvn") if not shutil.which(program)]
    return f"needs Java 17 and Maven: {' and '.join(missing)} not on PATH" if missing else None


def classpath():
    """Apache Kafka and Apache Avro, with their dependencies."""

    def fetch(folder):
        run_to_end(
            ["mvn", "-B", "-q", "-f", _POM, f"{_PLUGIN}:copy-dependencies", f"-DoutputDirectory={folder}"]
        )

    return str(_cached(hashlib.sha256(_POM.read_bytes()).hexdigest()[:16], fetch) / "*")


def apicurio_jar():
    def fetch(folder):
        artifact = f"-Dartifact=io.apicurio:apicurio-registry-app:{_APICURIO}:tar.gz:all"
        run_to_end(
            ["mvn", "-B", "-q", "-f", _POM, f"{_PLUGIN}:copy", artifact, f"-DoutputDirectory={folder}"]
        )
        (archive,) = folder.glob("*.tar.gz")
        run_to_end(["tar", "-xzf", archive, "-C", folder])
        archive.unlink()

    return next(_cached(f"apicurio-{_APICURIO}", fetch).glob("*-runner.jar"))


def _cached(name, fetch):
    folder = CHECKOUT / ".cache" / "jars" / name
    folder.parent.mkdir(parents=True, exist_ok=True)
    with folder.with_name(f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            partial = folder.with_name(f"{name}.partial")
            shutil.rmtree(partial, ignore_errors=True)
            fetch(partial)
            partial.rename(folder)
    return folder


def run_to_end(command):
    done = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL, timeout=600)
    if done.returncode:
        raise RuntimeError(f"{command[0]} failed:\n{done.stdout[-3000:]}{done.stderr[-3000:]}")
    return done.stdout
