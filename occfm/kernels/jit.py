"""The one way to compile a function with numba."""

import functools
import hashlib
import importlib.util
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast, overload

import numba

from occfm.kernels.compiler import KernelCompiler

F = TypeVar("F", bound=Callable[..., Any])

_OWN_IMPORT = re.compile(r"^from (occfm[\w.]*) import (\([^)]*\)|.*)", re.MULTILINE)


@overload
def kernel(function: F, /) -> F: ...
@overload
def kernel(
    *, inline: bool = ..., internal: bool = ..., allocates: bool = ..., reorder_sums: bool = ...
) -> Callable[[F], F]: ...
def kernel(
    function: Any = None,
    /,
    *,
    inline: bool = False,
    internal: bool = False,
    allocates: bool = False,
    reorder_sums: bool = False,
) -> Any:
    """Compile on first call, to run without the GIL, and cache on disk.

    internal: only kernels call it, so it gets no machine code of its own. Calling it from Python would crash.
    inline: it is internal, and is compiled into its callers.
    allocates: it makes arrays. Others skip reference counts, since their callers hold every array.
    reorder_sums: the compiler may vectorise its sums, which changes their rounding.
    """
    if function is None:
        return functools.partial(
            kernel, inline=inline, internal=internal, allocates=allocates, reorder_sums=reorder_sums
        )
    compiled = numba.njit(
        function,
        nogil=True,
        error_model="numpy",
        no_cfunc_wrapper=True,
        no_cpython_wrapper=inline or internal,
        forceinline=inline,
        fastmath={"reassoc", "contract"} if reorder_sums else False,
        _nrt=allocates,
        pipeline_class=KernelCompiler,
    )
    if numba.config.DISABLE_JIT or inline or internal:  # The cache has these within their callers.
        return compiled
    try:
        compiled.enable_caching()
    except RuntimeError:  # No writable folder: compile in every process.
        return compiled
    # numba checks only the kernel's own file, so a changed callee would leave stale machine code behind.
    compiled._cache._cache_file._source_stamp = source_digest(Path(function.__code__.co_filename))
    return compiled


@functools.cache
def source_digest(path: Path) -> str:
    """A hash of a module and of every module of ours that it imports, directly or not."""
    reached, queue = {path}, [path]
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
        stem = _folder_of(package).joinpath(*inside)
        files |= {stem.with_suffix(".py"), *(stem / f"{name}.py" for name in re.findall(r"\w+", names))}
    return frozenset(file for file in files if file.is_file())


@functools.cache
def _folder_of(package: str) -> Path:
    spec = importlib.util.find_spec(package)
    assert spec is not None and spec.origin is not None
    return Path(spec.origin).parent
