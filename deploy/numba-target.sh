# Sourced by install.sh and by occfm.sh, which must agree.
#
# numba keys its cache by the exact CPU model, so code compiled for the builder's would be of no use elsewhere.
# A portable target also gives every node the same machine code, and so the same rounding in a replay.
if [ -z "${NUMBA_CPU_NAME:-}" ]; then
    export NUMBA_CPU_NAME=x86-64-v3 NUMBA_CPU_FEATURES=
    for feature in avx2 bmi2 fma; do
        grep -qw "$feature" /proc/cpuinfo || NUMBA_CPU_NAME=generic
    done
fi
