"""Makes numba compile in about half the time, by leaving out work whose result no one uses.

numba optimises every function on its own and turns it into machine code. It then links the function's LLVM
code into each caller, and does both again. For a function that Python never calls, only the second time
counts. This and `lowering.py` reach into numba, whose version is pinned for that reason.
"""

import gc
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import llvmlite.binding as llvm
from numba.core import typed_passes, untyped_passes
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.core.compiler_machinery import PassManager, register_pass
from numba.core.postproc import PostProcessor, VariableLifetime
from numba.core.targetconfig import ConfigStack
from numba.core.transforms import canonicalize_cfg
from numba.core.types.functions import BaseFunction

from occfm.kernels.lowering import EXTREMES, KernelLower, extreme_signature

_ENVIRONMENT, _WRAPPERS = "_ZN08NumbaEnv", ("_ZN7cpython", "cfunc.")

_resolve_call, _post_process = BaseFunction.get_call_type, PostProcessor.run
_resolved: dict[Any, Any] = {}


class KernelCompiler(Compiler):  # type: ignore[misc]
    def compile_extra(self, function: Any) -> Any:
        with _sparing(self.state.targetctx.codegen()):
            return super().compile_extra(function)

    def define_pipelines(self) -> list[Any]:
        """numba's, without the passes for closures, comprehensions, `with` and unrolling."""
        pipeline = PassManager("nopython")
        for each in (
            untyped_passes.TranslateByteCode,
            untyped_passes.FixupArgs,
            untyped_passes.IRProcessing,
            untyped_passes.RewriteSemanticConstants,
            untyped_passes.DeadBranchPrune,
            untyped_passes.GenericRewrites,
            untyped_passes.ReconstructSSA,
            typed_passes.NopythonTypeInference,
            typed_passes.PreLowerStripPhis,
            typed_passes.InlineOverloads,
            # It marks where variables die, which matters only to reference counts.
            *([typed_passes.IRLegalization] if self.state.flags.nrt else []),
            typed_passes.AnnotateTypes,
            _Lowering,
            typed_passes.NoPythonBackend,
        ):
            pipeline.add_pass(each)
        pipeline.finalize()
        return [pipeline]


@register_pass(mutates_CFG=True, analysis_only=False)
class _Lowering(typed_passes.BaseNativeLowering):  # type: ignore[misc]
    _name = "kernel_lowering"
    lowering_class = KernelLower


@contextmanager
def _sparing(codegen: Any) -> Iterator[None]:
    """numba's lock is held, so nobody else's functions are compiled meanwhile."""
    changes: list[tuple[object, str, object]] = [
        (codegen, "_library_class", _Library),
        (BaseFunction, "get_call_type", _resolve_call_once),
        (PostProcessor, "run", _post_process_lazily),
    ]
    with ExitStack() as undo:
        for owner, name, ours in changes:
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, ours)
        if gc.isenabled():  # The collector would walk the compiler's many objects again and again.
            gc.disable()
            undo.callback(gc.enable)
        yield


def _resolve_call_once(function: Any, context: Any, arguments: Any, keywords: Any) -> Any:
    """numba tries every overload of an operator at each use, in each round of typing, and to lower it."""
    if keywords:
        return _resolve_call(function, context, arguments, keywords)
    if function.typing_key in EXTREMES and (extreme := extreme_signature(context, arguments)):
        function._impl_keys[extreme.args] = EXTREMES[function.typing_key]
        return extreme
    flags = ConfigStack().top()
    key = (function, tuple(arguments), flags.nrt, bool(flags.fastmath))
    if key not in _resolved:
        signature = _resolve_call(function, context, arguments, keywords)
        _resolved[key] = signature, function.get_impl_key(signature)
    signature, implementation = _resolved[key]
    function._impl_keys[signature.args] = implementation
    return signature


def _post_process_lazily(processor: Any, emit_dels: bool = False, extend_lifetimes: bool = False) -> None:
    """After each pass, numba works out which variables are live where. Mostly nothing reads that."""
    code = processor.func_ir
    if emit_dels or code.is_generator:
        _post_process(processor, emit_dels, extend_lifetimes)
    else:
        code.blocks = canonicalize_cfg(code.blocks)
        code.variable_lifetime, code.generator_info = VariableLifetime(code.blocks), None


class _Library(JITCodeLibrary):  # type: ignore[misc]
    _names: tuple[str, ...] = ()

    @property
    def is_only_linked(self) -> bool:
        return any(name.startswith(_ENVIRONMENT) for name in self._names) and not any(
            name.startswith(_WRAPPERS) for name in self._names
        )

    def add_ir_module(self, module: Any) -> None:
        self._names += tuple(module.globals)
        super().add_ir_module(module)

    def finalize(self) -> None:
        if not self.is_only_linked:
            # Callers go before their callees, since the linker takes only what is already asked for.
            self._linking_libraries = list(reversed(self._callees({})))
            super().finalize()
            return
        # numba looks these variables up in the running code, so they alone are made into some.
        variables = (name for name in self._names if name.startswith(_ENVIRONMENT))
        code = "\n".join(f'@"{name}" = common global ptr null' for name in dict.fromkeys(variables))
        self._codegen._add_module(llvm.parse_assembly(code))
        self._finalize_dynamic_globals()
        self._finalized = True

    def _callees(self, found: dict[Any, None]) -> dict[Any, None]:
        for library in self._linking_libraries:
            if library not in found and isinstance(library, _Library) and library.is_only_linked:
                library._callees(found)
            found.setdefault(library)
        return found

    def _optimize_functions(self, module: Any) -> None:
        """The passes over the whole module repeat these."""
        module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        for function in self._final_module.functions:
            if function.is_declaration:
                continue
            if function.linkage == llvm.Linkage.linkonce_odr:  # A callee, which may go once it is inlined.
                function.linkage = "internal"
            elif function.name.startswith(_WRAPPERS):  # Long, and run once for a whole batch.
                function.add_function_attribute("noinline")
                function.add_function_attribute("optnone")
        # Level 3 makes our kernels longer, and no faster.
        passes, builder = self._codegen._module_pass_manager(opt=2)
        passes.run(self._final_module, builder)
