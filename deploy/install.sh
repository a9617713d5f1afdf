#!/bin/sh
# Installs the checkout under PREFIX with its kernels compiled. The image is a copy of that folder.
# usage: deploy/install.sh PREFIX [EXTRAS]
set -eu
prefix=$1
extras=${2:+[$2]}
cd "$(dirname "$0")/.."

python3 -m venv --without-pip "$prefix/venv"
python3 -m pip --python "$prefix/venv/bin/python" install --quiet --no-cache-dir --constraint constraints.txt ".$extras"
find "$prefix/venv" -type d -name tests -prune -exec rm -r {} +
install -D deploy/occfm.sh "$prefix/bin/occfm"

deploy/compile-kernels.sh "$prefix"
