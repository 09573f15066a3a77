"""Stands in for `nvidia-smi` and `df`. Usage: hardware.py FOLDER PROGRAM ARGUMENT..."""

from __future__ import annotations

import hashlib
import json
import os
import sys
import time
from typing import Any

NO_DRIVER = (
    "NVIDIA-SMI has failed because it couldn't communicate with the NVIDIA driver. "
    "Make sure that the latest NVIDIA driver is installed and running.\n"
)


def gpu_fields(hardware: dict[str, Any], index: int) -> dict[str, object]:
    digits = hashlib.sha256(f"{hardware['id']}/{index}".encode()).hexdigest()
    uuid = "-".join(["GPU", digits[:8], digits[8:12], digits[12:16], digits[16:20], digits[20:32]])
    return {
        "index": index,
        "count": hardware["gpus"],
        "uuid": uuid,
        "gpu_uuid": uuid,
        "name": hardware["name"],
        "gpu_name": hardware["name"],
        "driver_version": hardware["driver"],
        "compute_cap": f"{hardware['capability']:.1f}",
        "memory.total": hardware["memory_mib"],
        "memory.free": hardware["memory_mib"] - 1,
        "memory.used": 1,
        "utilization.gpu": 0,
    }


def query_gpus(hardware: dict[str, Any], fields: list[str], form: list[str]) -> int:
    gpus = [gpu_fields(hardware, index) for index in range(hardware["gpus"])]
    for field in fields:
        # Drivers before 510 do not know the compute capability.
        if field not in gpus[0] or (field == "compute_cap" and hardware["cuda"] < 11.6):
            print(f'Field "{field}" is not a valid field to query.\n')
            return 2
    units = {"memory": " MiB", "utilization": " %"} if "nounits" not in form else {}
    if "noheader" not in form:
        print(", ".join(fields))
    for gpu in gpus:
        print(", ".join(f"{gpu[f]}{units.get(f.partition('.')[0], '')}" for f in fields))
    return 0


def print_summary(hardware: dict[str, Any]) -> None:
    driver, cuda = hardware["driver"], hardware["cuda"]
    rows = [f"NVIDIA-SMI {driver:<22} Driver Version: {driver:<14} CUDA Version: {cuda:.1f}"]
    for index in range(hardware["gpus"]):
        rows.append(f"{index:>3}  {hardware['name']:<45} 1MiB / {hardware['memory_mib']}MiB")
    print(time.ctime())
    for row in rows:
        print(f"+{'-' * 89}+\n| {row:<87} |")
    print(f"+{'-' * 89}+")


def nvidia_smi(hardware: dict[str, Any], arguments: list[str]) -> int:
    options = {name: value for name, _, value in (word.partition("=") for word in arguments)}
    if time.time() < hardware["fails_until"]:
        print(NO_DRIVER)
        return 9
    if not hardware["gpus"]:
        print("No devices were found")
        return 6
    form = options.get("--format", "").split(",")
    if not options:
        print_summary(hardware)
    elif "-L" in options or "--list-gpus" in options:
        for index in range(hardware["gpus"]):
            print("GPU {index}: {name} (UUID: {uuid})".format_map(gpu_fields(hardware, index)))
    elif "--query-gpu" in options and "csv" in form:
        return query_gpus(hardware, options["--query-gpu"].split(","), form)
    elif "--query-compute-apps" not in options or "csv" not in form:
        print("Invalid combination of input arguments. Please run 'nvidia-smi -h' for help.\n")
        return 2
    return 0


def df(hardware: dict[str, Any], arguments: list[str]) -> int:
    """Puts every path on the rented disk. Only the format of `df -Pk` is supported."""
    if any(word.startswith("-") and word.strip("-Pk") for word in arguments):
        print("df: the fake knows only the options -P and -k", file=sys.stderr)
        return 1
    size, used = hardware["disk_kib"], hardware["used_kib"]
    code = 0
    print("Filesystem     1024-blocks     Used Available Capacity Mounted on")
    for path in [word for word in arguments if not word.startswith("-")] or ["/"]:
        if os.path.exists(path):
            print(f"overlay {size:>18} {used:>8} {size - used:>9} {used * 100 // size + 1:>7}% /")
        else:
            print(f"df: {path}: No such file or directory", file=sys.stderr)
            code = 1
    return code


if __name__ == "__main__":
    folder, program, *arguments = sys.argv[1:]
    with open(f"{folder}/hardware.json") as file:
        facts = json.load(file)
    sys.exit({"nvidia-smi": nvidia_smi, "df": df}[program](facts, arguments))
