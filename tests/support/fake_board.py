"""A Raspberry Pi's sysfs tree and commands, in the kernel's and the firmware's documented formats."""

import os

PI4_STEPS_KHZ = (600_000, 750_000, 1_000_000, 1_500_000)
WIRELESS = """\
Inter-| sta-|   Quality        |   Discarded packets               | Missed | WE
 face | tus | link level noise |  nwid  crypt   frag  retry   misc | beacon | 22
"""


def write(folder, **files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, value in files.items():
        (folder / name).write_text(f"{value}\n")
    return folder


def cpufreq(root, number=0, steps_khz=PI4_STEPS_KHZ, governors="conservative ondemand userspace performance"):
    """Make a cpufreq policy, and return its folder."""
    return write(
        root / f"sys/devices/system/cpu/cpufreq/policy{number}",
        scaling_min_freq=min(steps_khz),
        scaling_max_freq=max(steps_khz),
        scaling_available_frequencies=" ".join(map(str, steps_khz)) + " ",
        scaling_available_governors=governors + " ",
        scaling_governor=governors.split()[1],
        scaling_setspeed="<unsupported>",
        scaling_cur_freq=min(steps_khz),
    )


def follow_setspeed(policy):
    """Make the current clock follow what is written to scaling_setspeed, as it does in the kernel."""
    (policy / "scaling_cur_freq").unlink()
    (policy / "scaling_cur_freq").symlink_to("scaling_setspeed")


def raspberry_pi(root, model="Raspberry Pi 4 Model B Rev 1.4"):
    """Make a whole board, and return its cpufreq policy."""
    base = write(root / "sys/firmware/devicetree/base")
    (base / "model").write_text(f"{model}\0")
    write(root / "sys/class/thermal/thermal_zone0", temp=61_337)
    write(root / "proc", meminfo="MemTotal:        3884024 kB\nMemAvailable:    3500000 kB")
    write(
        root / "proc/net",
        wireless=WIRELESS + " wlan0: 0000   53.  -57.  -256        0      0      0  0  0  0",
    )
    policy = cpufreq(root)
    follow_setspeed(policy)
    return policy


def command(monkeypatch, folder, name, script):
    """Put a shell script on the PATH."""
    file = write(folder / "bin", **{name: f"#!/bin/sh\n{script}"}) / name
    file.chmod(0o755)
    monkeypatch.setenv("PATH", f"{file.parent}{os.pathsep}{os.environ['PATH']}")


def vcgencmd(monkeypatch, folder, throttled="0x0", clock_hz=1_500_345_728):
    script = f"""case $1 in
get_throttled) echo throttled={throttled};;
measure_clock) echo 'frequency(48)={clock_hz}';;
*) echo 'error=1 error_msg="Command not registered"'; exit 255;;
esac"""
    command(monkeypatch, folder, "vcgencmd", script)


def supply(root, name="BAT0", type="Battery", **files):
    """Make a member of the power_supply class."""
    return write(root / "sys/class/power_supply" / name, type=type, **files)


def wifi(monkeypatch, root, power_save):
    write(root / "sys/class/net/eth0", operstate="up")
    write(root / "sys/class/net/wlan0", operstate="up", phy80211="")
    command(
        monkeypatch, root, "iw", f'[ "$*" = "dev wlan0 get power_save" ] && echo "Power save: {power_save}"'
    )
