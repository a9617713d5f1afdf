"""The one way to compile a function with numba."""

import functools
import hashlib
import importlib.util
import re
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, TypeVar, cast, overload

import numba
from numba.core.caching import NullCache
from numba.core.registry import CPUDispatcher

F = TypeVar("F", bound=Callable[..., Any])

_OWN_IMPORT = re.compile(r"^from (occfm[\w.]*) import (\([^)]*\)|.*)", re.MULTILINE)
_LONGEST_WAIT_S = 60.0
"""The other process may have been suspended."""

on_compile: list[Callable[[str], None]] = []
"""Each is told the name of a kernel that is not in the cache, before it is compiled."""


@overload
def kernel(function: F, /) -> F: ...
@overload
def kernel(*, inline: bool = ..., allocates: bool = ..., reorder_sums: bool = ...) -> Callable[[F], F]: ...
def kernel(
    function: Any = None,
    /,
    *,
    inline: bool = False,
    allocates: bool = False,
    reorder_sums: bool = False,
) -> Any:
    """Compile on first call, to run without the GIL, and cache on disk.

    A kernel gets machine code of its own only once Python calls it.

    inline: it is always compiled into the kernels that call it.
    allocates: it makes arrays. Others skip reference counts, since their callers hold every array.
    reorder_sums: the compiler may vectorise its sums, which changes their rounding.
    """
    if function is None:
        return functools.partial(kernel, inline=inline, allocates=allocates, reorder_sums=reorder_sums)
    if numba.config.DISABLE_JIT:
        return function
    options = {
        "nopython": True,
        "nogil": True,
        "error_model": "numpy",
        "no_cfunc_wrapper": True,
        "fastmath": {"reassoc", "contract"} if reorder_sums else False,
        "_nrt": allocates,
    }
    return _Kernel(function, options, inline)


class _Kernel(CPUDispatcher):  # type: ignore[misc]
    """What Python calls. Other kernels see a `_Callee` in its place."""

    def __init__(self, function: Any, options: dict[str, Any], inline: bool) -> None:
        super().__init__(function, targetoptions=options, pipeline_class=_compiler)
        self._callee_options = options | {"no_cpython_wrapper": True, "forceinline": inline}
        self._digest = source_digest(Path(function.__code__.co_filename))

    @functools.cached_property
    def _callee(self) -> "_Callee":
        return _Callee(self.py_func, targetoptions=self._callee_options, pipeline_class=_compiler)

    @property
    def _numba_type_(self) -> Any:
        return self._callee._numba_type_

    def compile(self, signature: Any) -> Any:
        if isinstance(self._cache, NullCache):
            with suppress(RuntimeError):  # No writable folder: compile in every process.
                self.enable_caching()
                # numba checks only the kernel's own file, so a changed callee would leave stale code behind.
                self._cache._cache_file._source_stamp = self._digest
        index = getattr(self._cache, "_cache_file", None)
        if index and self._cache._index_key(signature, self.targetctx.codegen()) in index._load_index():
            return super().compile(signature)
        for listener in on_compile:
            listener(self.__name__)
        with _alone(Path(index._index_path + ".lock")) if index else nullcontext():
            return super().compile(signature)


class _Callee(CPUDispatcher):  # type: ignore[misc]
    """Has no machine code of its own. The cache has it within its callers."""

    def get_call_template(self, arguments: Any, keywords: Any) -> Any:
        """numba would compile once more for each constant that is passed."""
        return super().get_call_template(tuple(map(numba.types.unliteral, arguments)), keywords)


def _compiler(*arguments: Any) -> Any:
    """Imported late, since that takes a tenth of a second and is seldom needed."""
    from occfm.kernels.compiler import KernelCompiler

    return KernelCompiler(*arguments)


@contextmanager
def _alone(path: Path) -> Iterator[None]:
    """Waits while another process compiles this kernel, whose work is then in the cache.

    That also keeps two from writing different signatures to one file. Without a lock, each just compiles.
    """
    with ExitStack() as held:
        with suppress(ImportError, OSError):
            import fcntl

            file, deadline_s = held.enter_context(path.open("w")), time.monotonic() + _LONGEST_WAIT_S
            while time.monotonic() < deadline_s:
                with suppress(BlockingIOError):
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                time.sleep(0.02)
        yield


@functools.cache
def source_digest(path: Path) -> str:
    """A hash of a module, of every module of ours that it imports, directly or not, and of the compiler."""
    reached = {path, Path(__file__).with_name("compiler.py"), Path(__file__).with_name("lowering.py")}
    queue = [path]
    while queue:
        fresh = _own_imports(queue.pop()) - reached
        reached |= fresh
        queue.extend(fresh)
    return hashlib.sha256(b"".join(sorted(file.read_bytes() for file in reached))).hexdigest()


@functools.cache
def _own_imports(path: Path) -> frozenset[Path]:
    files = set()
    for module, names in cast(list[tuple[str, str]], _OWN_IMPORT.findall(path.read_text("utf-8"))):
        package, *inside = module.split(".")
        if folder := _folder_of(package):
            stem = folder.joinpath(*inside)
            files |= {stem.with_suffix(".py"), *(stem / f"{name}.py" for name in re.findall(r"\w+", names))}
    return frozenset(file for file in files if file.is_file())


@functools.cache
def _folder_of(package: str) -> Path | None:
    spec = importlib.util.find_spec(package)
    return Path(spec.origin).parent if spec and spec.origin else None
