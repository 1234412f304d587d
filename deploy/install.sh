#!/bin/sh
# Installs, upgrades or removes the opl service. `--help` lists the options.
set -eu

exit_with_error() {
    echo "install.sh: $1. Nothing was changed." >&2
    exit 1
}

# uname cannot tell, because a 32-bit Raspberry Pi OS often runs on a 64-bit kernel.
[ "$(getconf LONG_BIT)" = 64 ] ||
    exit_with_error "this system is 32-bit, and ONNX Runtime needs 64; flash the 64-bit image"
python3 -c 'import sys; sys.exit(sys.version_info < (3, 10))' 2>/dev/null ||
    exit_with_error "opl needs Python 3.10 or later (Raspberry Pi OS bookworm, or JetPack 6), \
and this system has $(python3 --version 2>/dev/null || echo none)"

exec python3 -B "$(dirname "$0")" "$@"
