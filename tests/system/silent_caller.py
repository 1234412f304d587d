"""A Bluetooth device that connects to another, sends nothing, and exits when it is disconnected.

    python -m tests.system.silent_caller ADAPTER ADDRESS [--repeat]

It prints a line for each connection. With `--repeat`, it connects again after each disconnection.
"""

import asyncio
import sys

from bleak import BleakClient, BleakScanner


async def hold_connection(adapter_name, address):
    disconnected = asyncio.Event()
    options = {"bluez": {"adapter": adapter_name}}
    device = await BleakScanner.find_device_by_address(address, timeout=120, **options)
    async with BleakClient(device, lambda _: disconnected.set(), timeout=120, **options):
        print("connected", flush=True)
        await disconnected.wait()


async def main():
    adapter_name, address, *flags = sys.argv[1:]
    await hold_connection(adapter_name, address)
    while "--repeat" in flags:
        await hold_connection(adapter_name, address)


if __name__ == "__main__":
    asyncio.run(main())
