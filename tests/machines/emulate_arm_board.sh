#!/usr/bin/env bash
# Usage: emulate_arm_board.sh pi4|orin COMMAND…
# Runs COMMAND in a mount namespace where the kernel's files describe that board's processor, since
# qemu would show the host's. The Orin is in its 30 W mode, with 8 of 12 cores online.
set -euo pipefail
if [ "$1" != --in-namespace ]; then
    exec unshare --map-root-user --mount "$0" --in-namespace "$@"
fi

features="fp asimd evtstrm crc32 cpuid"
case $2 in
pi4) export QEMU_CPU=cortex-a72 && part=0xd08 present_count=4 online_count=4 ;;
orin) # qemu has no Cortex-A78AE, and the A76 has the same instructions
    export QEMU_CPU=cortex-a76 && part=0xd42 present_count=12 online_count=8
    features+=" aes pmull sha1 sha2 atomics fphp asimdhp asimdrdm lrcpc dcpop asimddp"
    ;;
esac
shift 2

cpu=/sys/devices/system/cpu
mount -t tmpfs none $cpu
echo 255 >$cpu/kernel_max
echo "0-$((present_count - 1))" | tee $cpu/possible >$cpu/present
echo "0-$((online_count - 1))" >$cpu/online
for ((core = 0; core < present_count; core++)); do
    mkdir $cpu/cpu$core
    echo $((core < online_count)) >$cpu/cpu$core/online
    ((core < online_count)) || continue
    mkdir $cpu/cpu$core/topology
    echo $((core / 4)) >$cpu/cpu$core/topology/physical_package_id
    echo "$((core / 4 * 4))-$((core / 4 * 4 + 3))" >$cpu/cpu$core/topology/core_siblings_list
    printf '%s\n' "processor	: $core" "Features	: $features" "CPU implementer	: 0x41" \
        "CPU architecture: 8" "CPU variant	: 0x0" "CPU part	: $part" "CPU revision	: 1" ""
done >$cpu/cpuinfo
mount --bind $cpu/cpuinfo /proc/cpuinfo
exec "$@"
