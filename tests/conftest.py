import os
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.support.apicurio import any_registry
from tests.support.broker import any_broker
from tests.support.deployment import Deployment
from tests.support.java import CHECKOUT, why_no_java
from tests.support.kernels import compiling_kernels

# Each of these is one long test or a few. Started last, it would leave the other workers idle.
_LONGEST_FIRST = (
    "chaos/",
    "scale_out/",
    "formats/test_upgrade",
    "shard/test_other_logs",
    "test_end_to_end",
    "kafka/test_security",
    "test_packaging",
)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_setupnodes(config):
    """Before pytest's workers start: one broker and registry for all, and the kernels that each needs."""
    if not config.getoption("share"):
        return
    shared = ExitStack()
    config.add_cleanup(shared.close)
    with compiling_kernels():
        if not why_no_java():
            os.environ["OCCFM_TEST_BOOTSTRAP"] = shared.enter_context(any_broker())
            os.environ["OCCFM_TEST_REGISTRY"] = shared.enter_context(any_registry()).url


def pytest_addoption(parser):
    parser.addoption("--share", action="store_true", help="give the workers one broker and compiled kernels")


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: not item.nodeid.removeprefix("tests/").startswith(_LONGEST_FIRST))


@pytest.fixture(scope="session")
def java():
    """Skips the test unless Java and Maven are installed."""
    if reason := why_no_java():
        pytest.skip(reason)


@pytest.fixture(scope="session")
def bootstrap(request):
    """The address of a real broker that all tests share. It does not create topics by itself."""
    if not os.environ.get("OCCFM_TEST_BOOTSTRAP"):
        request.getfixturevalue("java")
    with any_broker() as address:
        yield address


@pytest.fixture(scope="session")
def apicurio(java):
    """A real Schema Registry that all tests share."""
    with any_registry() as registry:
        yield registry


@pytest.fixture
def deployment(bootstrap, tmp_path):
    """An application with a name of its own. Its topics do not exist until `create_topics`."""
    with Deployment(bootstrap, tmp_path) as fresh:
        yield fresh


@pytest.fixture(scope="session")
def data_folder():
    """Public data sets, whose licences keep them out of the repository."""
    folder = Path(os.environ.get("OCCFM_TEST_DATA", CHECKOUT.parent / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip(f"no data sets in {folder}: set OCCFM_TEST_DATA")
    return folder.resolve()


def _fail_if_skipped_in_ci(report):
    """In CI everything is installed, so a skip is a test that has silently stopped running."""
    if report.skipped and not hasattr(report, "wasxfail") and os.environ.get("CI") == "true":
        report.outcome = "failed"
        report.longrepr = f"No test may skip under CI=true. {report.longrepr[2]}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return _fail_if_skipped_in_ci((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return _fail_if_skipped_in_ci((yield))
