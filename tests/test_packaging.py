"""What `pip install` gives: built from a copy of the checkout, and run where the checkout cannot be seen."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.support.java import CHECKOUT


def run(*command, cwd):
    env = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "GIT_"))}
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree, uncommitted changes included, as a commit."""
    folder = tmp_path_factory.mktemp("repository")
    listed = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=CHECKOUT)
    for name in listed.split("\0"):
        if (CHECKOUT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(CHECKOUT / name, folder / name)
    author = ("-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false")
    for arguments in (["init"], ["add", "."], [*author, "commit", "--message", "test"]):
        run("git", *arguments, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(repository):
    """Built from the source archive, so that a file missing from either shows."""
    run(sys.executable, "-m", "build", "--no-isolation", cwd=repository)
    return next((repository / "dist").glob("*.whl"))


def contents(wheel):
    with zipfile.ZipFile(wheel) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def lend_dependencies(distribution, extras, site_packages):
    """Links in the declared dependencies and no others, so that nothing is downloaded."""
    for requirement in map(Requirement, distribution.requires or []):
        marker = requirement.marker
        if marker and not any(marker.evaluate({"extra": extra}) for extra in ["", *extras]):
            continue
        needed = metadata.distribution(requirement.name)
        for top in {file.parts[0] for file in needed.files} - {"..", "__pycache__"}:
            if not (site_packages / top).exists():
                (site_packages / top).symlink_to(needed.locate_file(top))
        lend_dependencies(needed, requirement.extras, site_packages)


def lend_kernels(site_packages):
    """numba keys them by their source, which is the same. Compiling them again would take a minute."""
    for root, package in ((CHECKOUT, "occfm"), (CHECKOUT / "worker", "occfm_worker")):
        for compiled in (root / package).rglob("*.nb[ic]"):
            if (cache := site_packages / compiled.parent.relative_to(root)).is_dir():
                shutil.copy(compiled, cache)


def test_the_wheel_takes_no_name_that_a_users_module_may_have(wheel):
    top_level = {name.partition("/")[0] for name in contents(wheel)}
    assert {name for name in top_level if not name.endswith(".dist-info")} == {"occfm", "occfm_worker"}


def test_a_git_url_gives_the_same_package_as_the_wheel(repository, wheel, tmp_path):
    offline = ("--no-deps", "--no-build-isolation", "--no-index", "--no-cache-dir")
    run(sys.executable, "-m", "pip", "wheel", *offline, f"git+{repository.as_uri()}", cwd=tmp_path)
    assert contents(next(tmp_path.glob("*.whl"))) == contents(wheel)


def test_the_installed_wheel_runs_the_demo_with_only_its_declared_dependencies(wheel, tmp_path):
    venv = tmp_path / "venv"
    run(sys.executable, "-m", "venv", "--without-pip", venv, cwd=tmp_path)
    pip = (sys.executable, "-m", "pip", "--python", venv / "bin" / "python")
    run(*pip, "install", "--no-deps", "--no-index", wheel, cwd=tmp_path)
    site_packages = Path(sysconfig.get_path("purelib", "venv", {"base": venv}))
    lend_dependencies(metadata.Distribution.at(next(site_packages.glob("occfm-*"))), [], site_packages)
    run(*pip, "check", cwd=tmp_path)
    lend_kernels(site_packages)

    result = json.loads(run(venv / "bin" / "occfm", "demo", "--events", "3000", "--json", cwd=tmp_path))
    assert (result["predictions"], result["examples"], result["dead_letters"]) == (3000, 3000, 0)
