"""The cache of machine code, which leans on a private part of numba."""

import os
import subprocess
import sys

CALLER = """
from occfm.kernels.jit import kernel
from occfm_example.callee import answer

@kernel
def call():
    return answer()
"""
CALLEE = """
from occfm.kernels.jit import kernel

@kernel
def answer():
    return {}
"""
RUN = "from occfm_example.caller import call; print(call(), sum(call.stats.cache_hits.values()))"


def test_a_kernel_is_cached_until_a_module_that_it_imports_changes(tmp_path):
    package = tmp_path / "occfm_example"
    package.mkdir()
    (package / "__init__.py").touch()
    (package / "caller.py").write_text(CALLER)

    def answer_and_cache_hits(answer):
        (package / "callee.py").write_text(CALLEE.format(answer))
        env = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
        return subprocess.check_output([sys.executable, "-B", "-c", RUN], cwd=tmp_path, env=env).split()

    assert [answer_and_cache_hits(answer) for answer in (1, 1, 2)] == [
        [b"1", b"0"],
        [b"1", b"1"],
        [b"2", b"0"],
    ]
