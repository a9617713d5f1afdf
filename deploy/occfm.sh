#!/bin/sh
# The image's `occfm` command: points numba at the kernels that were compiled when the image was built.
set -eu
prefix=$(dirname "$(dirname "$(readlink -f "$0")")")

# numba keys its cache by the exact CPU model, so code compiled for the builder's would be of no use elsewhere.
# A portable target also gives every node the same machine code, and so the same rounding in a replay.
if [ -z "${NUMBA_CPU_NAME:-}" ]; then
    export NUMBA_CPU_NAME=x86-64-v3 NUMBA_CPU_FEATURES=
    for feature in avx2 bmi2 fma; do
        grep -qw "$feature" /proc/cpuinfo || NUMBA_CPU_NAME=generic
    done
fi

# numba ignores a cache that it cannot write to, and the root file system may be read-only.
if [ -z "${NUMBA_CACHE_DIR:-}" ]; then
    export NUMBA_CACHE_DIR="${TMPDIR:-/tmp}/occfm-kernels"
    cp -R --update "$prefix/kernels/." "$NUMBA_CACHE_DIR" ||
        echo "occfm: mount a writable ${TMPDIR:-/tmp}, or every start compiles for about a minute" >&2
fi

exec "$prefix/venv/bin/occfm" "$@"
