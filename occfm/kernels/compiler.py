"""Makes numba compile in about half the time, by leaving out work whose result no one uses.

numba optimises every function on its own and turns it into machine code. It then links the function's LLVM
code into each caller, and does both again. For a function that Python never calls, only the second time
counts. This reaches into numba, whose version is pinned for that reason.
"""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import llvmlite.binding as llvm
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler

_ENVIRONMENT, _WRAPPERS = "_ZN08NumbaEnv", ("_ZN7cpython", "cfunc.")

on_compile: list[Callable[[str], None]] = []
"""Each is told the name of a kernel that is about to be compiled, and so was not in the cache."""


class KernelCompiler(Compiler):  # type: ignore[misc]
    def compile_extra(self, function: Any) -> Any:
        for listener in on_compile:
            listener(function.__name__)
        with _sparing(self.state.targetctx.codegen()):
            return super().compile_extra(function)


@contextmanager
def _sparing(codegen: Any) -> Iterator[None]:
    """numba's lock is held, so nobody else's functions are compiled meanwhile."""
    usual, collects = codegen._library_class, gc.isenabled()
    codegen._library_class = _Library
    gc.disable()  # The collector would walk the compiler's many objects again and again.
    try:
        yield
    finally:
        codegen._library_class = usual
        if collects:
            gc.enable()


class _Library(JITCodeLibrary):  # type: ignore[misc]
    def _optimize_functions(self, module: Any) -> None:
        """The passes over the whole module repeat these."""
        module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        if not self._is_only_linked():
            super()._optimize_final_module()

    def _finalize_final_module(self) -> None:
        if not self._is_only_linked():
            return super()._finalize_final_module()  # type: ignore[no-any-return]
        # numba looks these variables up in the running code, so they alone are made into some.
        variables = "\n".join(f'@"{name}" = common global ptr null' for name in self._environments())
        self._codegen._add_module(llvm.parse_assembly(variables))
        self._finalize_dynamic_globals()
        self._finalized = True

    def _is_only_linked(self) -> bool:
        names = (function.name for function in self._final_module.functions)
        return bool(self._environments()) and not any(name.startswith(_WRAPPERS) for name in names)

    def _environments(self) -> list[str]:
        return [
            each.name for each in self._final_module.global_variables if each.name.startswith(_ENVIRONMENT)
        ]
