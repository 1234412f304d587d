"""Lets ONNX Runtime load on an Arm board with offline cores, as in a Jetson's low power modes.

Before release 1.27, it aborts on import if the kernel lists a core as present but not as online. A
process therefore mounts the second list over the first, in a mount namespace of its own. The unit
has the same mount. The installer runs this file too, so it imports only the standard library.
"""

import os
from pathlib import Path

_PRESENT_PATH = Path("/sys/devices/system/cpu/present")
_ONLINE_PATH = Path("/sys/devices/system/cpu/online")

_CLONE_NEWNS = 0x20000
_CLONE_NEWUSER = 0x10000000
_MS_BIND = 0x1000
_MS_REC = 0x4000
_MS_SLAVE = 0x80000


def has_visible_offline_cores() -> bool:
    """Return whether this is an Arm process that sees a present core that is not online."""
    try:
        is_arm = os.uname().machine == "aarch64"
        return is_arm and _PRESENT_PATH.read_bytes() != _ONLINE_PATH.read_bytes()
    except OSError:
        return False


def hide_offline_cores() -> None:
    """Hide them from this process and its children. Call this before any thread starts.

    Where the kernel denies the namespace, nothing changes, and `opl-cli doctor` reports that.
    """
    if not has_visible_offline_cores():
        return
    # A child tries first, since a process cannot leave a user namespace that it failed to set up.
    if (child_pid := os.fork()) == 0:
        try:
            _mount_online_over_present()
            os._exit(0)
        finally:
            os._exit(1)
    if os.waitpid(child_pid, 0)[1] == 0:
        _mount_online_over_present()


def _mount_online_over_present() -> None:
    import ctypes

    def call_libc(name: str, *arguments: object) -> None:
        if getattr(ctypes.CDLL(None, use_errno=True), name)(*arguments):
            raise OSError(ctypes.get_errno(), f"{name}{arguments} failed")

    user_id, group_id = os.geteuid(), os.getegid()
    call_libc("unshare", _CLONE_NEWNS | (_CLONE_NEWUSER if user_id else 0))
    if user_id:  # the user keeps the same IDs, and the permissions of every group
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user_id} {user_id} 1")
        Path("/proc/self/gid_map").write_text(f"{group_id} {group_id} 1")
    # Otherwise the next mount would propagate to the rest of the system.
    call_libc("mount", None, b"/", None, ctypes.c_ulong(_MS_REC | _MS_SLAVE), None)
    paths = bytes(_ONLINE_PATH), bytes(_PRESENT_PATH)
    call_libc("mount", *paths, None, ctypes.c_ulong(_MS_BIND), None)
