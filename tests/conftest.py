import os
from pathlib import Path

import pytest

from tests.support.broker import any_broker
from tests.support.deployment import Deployment
from tests.support.java import CHECKOUT, why_no_java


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
