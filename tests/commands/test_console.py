import os
import subprocess

import numpy as np

from tests.support.backtests import write_csv
from tests.support.deployment import OCCFM
from tests.support.java import CHECKOUT


def test_a_console_that_is_not_utf_8(tmp_path):
    data = write_csv(tmp_path / "价格.csv", {"价格": np.arange(500) % 2 + 0.5, "label": np.arange(500) % 2})
    environment = os.environ | {"PYTHONIOENCODING": "cp1252"}
    done = subprocess.run(
        [*OCCFM, "backtest", "--data", data], cwd=CHECKOUT, env=environment, capture_output=True
    )
    assert done.returncode == 0, done.stderr
    assert rb"leak: '\u4ef7\u683c'" in done.stdout
