"""A placement policy in Python: the job that needs the least goes first."""

from __future__ import annotations

import json
from copy import deepcopy

from componentize_py_types import Err
from wit_world import exports
from wit_world.exports import placement as api
from wit_world.exports.plugin import Description
from wit_world.imports import types
from wit_world.imports.log import Level, log

Fleet = dict[str, types.Machine]

settings = {"patience": 600}


class Plugin(exports.Plugin):
    """What every kind of plugin has. componentize-py finds each class by its interface's name."""

    def describe(self) -> Description:
        summary = "Starts the smallest job first, until another has waited too long"
        return Description("smallest-first", "0.1.0", summary, list(settings))

    def configure(self, given: str) -> None:
        for name, value in json.loads(given).items():
            if name not in settings:
                raise Err(f"there is no setting {name}, only patience")
            if type(value) is not int or value < 0:
                raise Err(f"{name} must be a whole number of seconds")
            settings[name] = value


class Placement(exports.Placement):
    def __init__(self) -> None:
        # The host sends what has changed, so the policy keeps the whole picture.
        self.jobs: dict[int, api.Job] = {}
        self.fleet: Fleet = {}

    def decide(self, now: int, changes: list[api.Change]) -> list[api.Decision]:
        for change in changes:
            self.learn(change)

        def is_overdue(job: api.Job) -> bool:
            return bool(now - job.submitted >= settings["patience"] * 1000)

        def turn(job: api.Job) -> tuple[bool, tuple[int, int], int]:
            return job.started is None, (0, 0) if is_overdue(job) else size(job), job.id

        decisions: list[api.Decision] = []
        fleet = self.fleet
        for job in sorted((job for job in self.jobs.values() if job.vacant), key=turn):
            rest = deepcopy(fleet)
            if placements := place(job, rest):
                fleet = rest
                log(Level.DEBUG, f"starting {job.name}")
                decisions.append(api.Decision_Start(api.Start(job.id, placements)))
            elif job.started is None:
                reason = "waits for room, and smaller jobs may go first"
                if is_overdue(job):
                    reason = "has waited long, and is next"
                decisions.append(api.Decision_Explain(types.Remark(job.id, reason)))
                if is_overdue(job):
                    break
        return decisions

    def learn(self, change: api.Change) -> None:
        if isinstance(change, api.Change_Job):
            self.jobs[change.value.id] = change.value
        elif isinstance(change, api.Change_JobGone):
            self.jobs.pop(change.value, None)
        elif isinstance(change, api.Change_Machine):
            self.fleet[change.value.name] = change.value
        else:
            self.fleet.pop(change.value, None)


def size(job: api.Job) -> tuple[int, int]:
    """Thousandths of a GPU, and then of a CPU."""
    gpus = sum(role.slots * role.needs.gpus * role.needs.gpu_share for role in job.roles)
    return gpus, sum(role.slots * role.needs.cpus for role in job.roles)


def place(job: api.Job, fleet: Fleet) -> list[types.Placement]:
    """Takes room for the job's vacant slots, or gives none if it lacks one that it must have."""
    names = job.machines or sorted(name for name in fleet if not fleet[name].reserved)
    machines = [fleet[name] for name in names if name in fleet]
    slots = [(role, nth < role.min_slots) for role in job.roles for nth in range(role.slots)]
    placements = []
    for slot in sorted(job.vacant, key=lambda slot: not slots[slot][1]):
        role, is_needed = slots[slot]
        for machine in machines:
            devices = take(machine, role.needs)
            if devices is not None:
                placements.append(types.Placement(slot, machine.name, devices))
                break
        else:
            if is_needed and job.started is None:
                return []
    return placements


def take(machine: types.Machine, needs: types.Needs) -> list[int] | None:
    """Claims room for one member, if there is any, and gives its devices."""
    devices = [
        device
        for device in machine.devices
        if device.free >= needs.gpu_share
        and device.memory_mib >= needs.vram_mib
        and (needs.gpu_models is None or device.model in needs.gpu_models)
    ][: needs.gpus]
    has_room = machine.free_cpus >= needs.cpus and machine.free_memory_mib >= needs.memory_mib
    if not has_room or len(devices) < needs.gpus:
        return None
    machine.free_cpus -= needs.cpus
    machine.free_memory_mib -= needs.memory_mib
    for device in devices:
        device.free -= needs.gpu_share
    return [device.index for device in devices]
