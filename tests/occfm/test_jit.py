"""Compiling and the cache of machine code, which lean on private parts of numba."""

import os
import subprocess
import sys

import numpy as np
import pytest

from occfm.kernels.jit import kernel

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


def test_two_processes_that_need_a_kernel_compile_it_once(tmp_path):
    package = tmp_path / "occfm_example"
    package.mkdir()
    (package / "__init__.py").touch()
    (package / "caller.py").write_text(CALLER)
    (package / "callee.py").write_text(CALLEE.format(7))
    env = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    command = [sys.executable, "-B", "-c", RUN]
    both = [subprocess.Popen(command, cwd=tmp_path, env=env, stdout=subprocess.PIPE) for _ in range(2)]
    assert sorted(each.communicate()[0].split() for each in both) == [[b"7", b"0"], [b"7", b"1"]]


def test_a_kernel_is_called_from_python_as_well_as_from_a_kernel():
    assert (_twice_the_last(np.arange(4.0)), _item(np.arange(4.0), 2)) == (6.0, 2.0)


def test_an_index_from_the_end_fails_where_indices_are_checked(tmp_path):
    (tmp_path / "occfm_example.py").write_text(
        "from occfm.kernels.jit import kernel\n@kernel\ndef item(values, place):\n    return values[place]\n"
    )
    env = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache"), "NUMBA_BOUNDSCHECK": "1"}
    code = "import numpy, occfm_example as e; print(e.item(numpy.ones(3), 2)); e.item(numpy.ones(3), -1)"
    run = subprocess.run([sys.executable, "-B", "-c", code], cwd=tmp_path, env=env, capture_output=True)
    assert run.stdout == b"1.0\n"
    assert b"IndexError" in run.stderr


@pytest.mark.parametrize("layout", [np.ascontiguousarray, np.asfortranarray, lambda grid: grid[::2, ::-1]])
def test_items_are_read_and_written_as_numpy_does(layout):
    compiled, plain = (layout(np.arange(20, dtype=np.int16).reshape(4, 5)) for _ in range(2))
    assert _shift(compiled, 2.5) == _shift.py_func(plain, 2.5)
    assert np.array_equal(compiled, plain)


@kernel(inline=True)
def _item(values, place):
    return values[place]


@kernel
def _twice_the_last(values):
    return 2 * _item(values, len(values) - 1)


@kernel
def _shift(grid, step):
    before = 0
    for row in range(len(grid)):
        if row % 2:
            odd = grid[row, 4]
        grid[row, 4 - row] = before + step
        before = grid[len(grid) - 1 - row, np.uint8(row)]
    return before + odd


@kernel
def _extremes(first, second):
    return min(first, second), max(first, second, 0)


@pytest.mark.parametrize("pair", [(-2, 3), (2, -0.5), (np.uint8(200), -1), (np.nan, 1.0), (1.0, np.nan)])
def test_min_and_max_are_pythons(pair):
    np.testing.assert_equal(_extremes(*pair), _extremes.py_func(*pair))
