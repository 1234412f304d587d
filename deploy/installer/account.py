"""The service's user account, and its access to the data."""

import grp
import os
import pwd
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from installer.paths import ACL_GRANTS_DIRECTORY, SERVICE_HOME_DIRECTORY, SERVICE_USER
from installer.system import InstallerError, print_line, run_command, try_command

_PRIVATE_TMP_DIRECTORIES = (Path("/tmp"), Path("/var/tmp"))  # hidden by the unit's PrivateTmp
_SERVICE_UMASK = 0o027  # as in opl.service


def create_service_user() -> None:
    """Create the service's user if it is missing, and give it access to Bluetooth."""
    if try_command("id", SERVICE_USER).returncode:
        useradd = ("useradd", "--system", "--user-group", "--shell", "/usr/sbin/nologin")
        home_options = ("--home-dir", SERVICE_HOME_DIRECTORY, "--no-create-home")
        run_command("create the service's user", *useradd, *home_options, SERVICE_USER)
    elif (home := pwd.getpwnam(SERVICE_USER).pw_dir) != str(SERVICE_HOME_DIRECTORY):
        raise InstallerError(
            f"the service needs the user name {SERVICE_USER}, but another account has it: "
            f"its home directory is {home}, expected {SERVICE_HOME_DIRECTORY}"
        )
    add_service_user_to_groups("bluetooth")


def add_service_user_to_groups(*groups: str) -> None:
    """Add the service's user to those of `groups` that exist."""
    for group in sorted({group.gr_name for group in grp.getgrall()}.intersection(groups)):
        _add_to_group(SERVICE_USER, group)


def create_service_directory(directory: Path) -> None:
    """Create `directory` if it is missing, and give all of it to the service's user."""
    install = ("install", "-d", "-m", "750", "-o", SERVICE_USER, "-g", SERVICE_USER)
    run_command(f"create {directory}", *install, directory)
    # A node that was restored from a backup may belong to any user.
    owner = f"{SERVICE_USER}:{SERVICE_USER}"
    run_command(f"change the owner of {directory}", "chown", "-R", owner, directory)


def add_sudo_user_to_service_group() -> None:
    """Let the user who invoked sudo use the node without it."""
    sudo_user = os.environ.get("SUDO_USER", "root")
    if sudo_user != "root" and sudo_user not in grp.getgrnam(SERVICE_USER).gr_mem:
        _add_to_group(sudo_user, SERVICE_USER)
        print_line(
            f"{sudo_user} was added to the group {SERVICE_USER}. "
            "Until the next login, use `sudo opl-cli`."
        )


def _add_to_group(user: str, group: str) -> None:
    run_command(f"add {user} to the group {group}", "usermod", "--append", "--groups", group, user)


def get_service_user_options() -> dict[str, Any]:
    """Return the `subprocess` options that run a command as the service's user."""
    group_id = pwd.getpwnam(SERVICE_USER).pw_gid
    return {
        "user": SERVICE_USER,
        "group": group_id,
        "extra_groups": os.getgrouplist(SERVICE_USER, group_id),
        "umask": _SERVICE_UMASK,
        "cwd": "/",
    }


@contextmanager
def switch_to_service_user() -> Iterator[None]:
    """Give this process only the service's file permissions, for the duration of the block."""
    account = pwd.getpwnam(SERVICE_USER)
    root_group_id, root_groups = os.getegid(), os.getgroups()
    root_umask = os.umask(_SERVICE_UMASK)
    try:
        os.setgroups([])
        os.setegid(account.pw_gid)
        os.seteuid(account.pw_uid)
        yield
    finally:
        os.seteuid(0)
        os.setegid(root_group_id)
        os.setgroups(root_groups)
        os.umask(root_umask)


def validate_service_path(path: Path) -> None:
    """Check that `path` exists, can be named in a unit file, and is visible to the service."""
    if not path.exists():
        raise InstallerError(f"{path} does not exist")
    if not str(path).isprintable():
        raise InstallerError(
            f"the path {str(path)!r} has characters that a unit file cannot hold; rename it"
        )
    if any(map(path.is_relative_to, _PRIVATE_TMP_DIRECTORIES)):
        raise InstallerError(
            f"the service cannot access {path}; move it out of the temporary directory"
        )


def grant_traverse_access(path: Path) -> None:
    """Let the service traverse, but not list, the parents of `path`, such as a home directory."""
    for directory in reversed(path.parents):
        if try_command("test", "-x", directory, **get_service_user_options()).returncode == 0:
            continue
        acl_entry = f"u:{SERVICE_USER}:x"
        run_command(f"let the service traverse {directory}", "setfacl", "-m", acl_entry, directory)
        granted_directories = _list_granted_directories()
        if directory not in granted_directories:
            ACL_GRANTS_DIRECTORY.mkdir(parents=True, exist_ok=True)
            (ACL_GRANTS_DIRECTORY / str(len(granted_directories))).symlink_to(directory)
        print_line(f"The service may now traverse {directory}, to reach {path.name}.")


def revoke_traverse_access() -> None:
    """Remove the ACL entries that `grant_traverse_access` added."""
    for directory in _list_granted_directories():
        try_command("setfacl", "-x", f"u:{SERVICE_USER}", directory)


def _list_granted_directories() -> list[Path]:
    return [link.readlink() for link in ACL_GRANTS_DIRECTORY.glob("*")]


def check_readable(path: Path) -> None:
    """Check that the service can read everything under `path` that the scanner does not ignore."""
    is_ignored = ("(", "-name", ".*", "-o", "-name", "lost+found", ")", "!", "-path", str(path))
    is_unreadable = shlex.split("( ! -type l ! -readable -o -type d ! -executable )")
    expression = (*is_ignored, "-prune", "-o", *is_unreadable, "-print", "-quit")
    unreadable_path = try_command(
        "find", "-H", path, *expression, **get_service_user_options()
    ).stdout
    if not unreadable_path:
        return
    acl_entries = f"u:{SERVICE_USER}:rX"
    if path.is_dir():
        acl_entries += f",d:u:{SERVICE_USER}:rX"  # the default entry, for files added later
    raise InstallerError(
        f"the service's user cannot read {unreadable_path.strip()!r}. "
        "Grant access with this command, and run the installer again:\n"
        f"  sudo setfacl -R -m {acl_entries} {shlex.quote(str(path))}"
    )
