# What a page's `sh` block runs in. PATH holds only harmless programs. Any other command is written
# to $SKIPPED_COMMANDS instead, for static_checks.py to check.
set -euo pipefail

skip_command() { printf '%s\0' "$@" $'\36' >>"$SKIPPED_COMMANDS"; }
command_not_found_handle() { skip_command "$@"; }

# Bash does not search PATH for a name with a slash.
.ci/aarch64() { skip_command .ci/aarch64 "$@"; }
.ci/install-packages() { skip_command .ci/install-packages "$@"; }
.venv/bin/python() { static_checks.python "$@"; }
deploy/install.sh() { skip_command deploy/install.sh "$@"; }

# Every user and every board is this one.
sudo() {
    if [[ $1 == -u ]]; then shift 2; fi
    "$@"
}
ssh() {
    if [[ $1 == -* ]]; then skip_command ssh "$@"; else "${@:2}"; fi
}

# What follows `compose` in a block works on that lab's files.
in_lab=
opl-cli() {
    if [[ " $* " == *" compose "* ]]; then in_lab=yes; fi
    if [[ $in_lab || " $* " == *" demo "* || " $* " == *" engine install "* ]]; then
        skip_command opl-cli "$@"
    else
        command opl-cli "$@"
    fi
}

# A user leaves it running, and continues in another terminal.
opld() {
    command opld "$@" >>"$HOME/opld.log" 2>&1 &
    echo "$! $1" >>"$STARTED_DAEMONS"
    until [[ -S $1/control.sock ]]; do
        kill -0 $! || { cat "$HOME/opld.log" >&2 && false; }
        sleep 0.1
    done
}
