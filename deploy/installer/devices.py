"""The devices that a node's sandbox admits.

The service can write its own settings, so they can only revoke access. Root grants a class with
--allow, and the drop-in records that. Grants are by class, because a device's number changes when
it is plugged in again.
"""

import shutil
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from installer.paths import ServiceNode
from installer.system import install_packages

_GRANT_COMMENT = "# --allow "


class _DeviceClass(NamedTuple):
    driver_names: tuple[str, ...]  # as in /proc/devices
    group: str
    kernel_module: str  # systemd looks up `driver_names` once, so this must be loaded before


DEVICE_CLASSES = {
    "v4l2": _DeviceClass(("video4linux",), "video", "videodev"),
    "picamera": _DeviceClass(("video4linux", "media", "dma_heap"), "video", "videodev"),
    "alsa": _DeviceClass(("alsa",), "audio", "snd"),
}


def install_device_packages(class_names: Collection[str]) -> None:
    if "picamera" in class_names and not shutil.which("rpicam-vid"):
        install_packages("rpicam-apps-lite")
    if "alsa" in class_names and not Path("/usr/share/alsa/alsa.conf").exists():
        install_packages("libasound2-data")


def read_granted_classes(node: ServiceNode) -> set[str]:
    path = node.device_drop_in_file
    lines = path.read_text().splitlines() if path.exists() else []
    return {name for name in DEVICE_CLASSES if _GRANT_COMMENT + name in lines}


def format_device_drop_in(class_names: Collection[str], *, needs_gpu: bool) -> str:
    """Return a drop-in that admits the devices of `class_names`.

    A GPU's devices differ between drivers, and some appear on first use. With `needs_gpu`, groups
    alone therefore control access. Any DeviceAllow line would deny all other devices.
    """
    unit_lines = ["[Unit]"]
    service_lines = ["[Service]", *["DevicePolicy=auto"] * needs_gpu]
    for name in sorted(class_names):
        driver_names, group, kernel_module = DEVICE_CLASSES[name]
        unit_lines += [f"{key}=modprobe@{kernel_module}.service" for key in ("Wants", "After")]
        service_lines += [_GRANT_COMMENT + name, f"SupplementaryGroups={group}"]
        if not needs_gpu:
            service_lines += [f"DeviceAllow=char-{driver} rw" for driver in driver_names]
    return "\n".join([*unit_lines, "", *service_lines, ""])
