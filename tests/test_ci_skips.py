import os
import shutil
import subprocess
import sys

import pytest

from tests.support.java import CHECKOUT


@pytest.mark.parametrize(("ci", "summary"), [("true", "1 failed, 2 errors"), ("", "3 skipped")])
def test_a_skip_fails_only_in_ci(tmp_path, ci, summary):
    shutil.copy(CHECKOUT / "tests" / "conftest.py", tmp_path)
    (tmp_path / "test_module.py").write_text("import pytest\npytest.importorskip('no_such_module')\n")
    (tmp_path / "test_cases.py").write_text(
        "import pytest\ndef test_body(): pytest.skip('why')\ndef test_fixture(data_folder): pass\n"
    )
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "--continue-on-collection-errors"],
        cwd=tmp_path,
        env=os.environ | {"CI": ci, "PYTHONPATH": str(CHECKOUT), "OCCFM_TEST_DATA": str(tmp_path / "none")},
        capture_output=True,
        text=True,
    )
    assert summary in done.stdout
    assert bool(done.returncode) == bool(ci)
