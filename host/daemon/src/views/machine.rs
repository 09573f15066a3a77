//! Makes the views of machines.

use schedhost_api::views::{GpuView, MachineView};
use schedhost_core::{Device, units};
use schedhost_runtime::MachineStatus;

use super::usage::add_to_machine;

pub(crate) fn view(MachineStatus { view, spec, question, usage }: MachineStatus) -> MachineView {
    let gpu = |device: &Device| GpuView {
        index: device.index,
        model: device.model.clone(),
        memory_mib: device.memory_mib,
        free_share: view.free_share(device.index),
        used_by: view.foreign.get(&device.index).cloned(),
        usage: None,
    };
    let mut machine = MachineView {
        name: view.name.clone(),
        ssh: spec.destination().map(String::from),
        link: view.link.clone(),
        question,
        cpus: units(view.capacity.cpus),
        free_cpus: units(view.free_cpus()),
        memory_mib: view.capacity.memory_mib,
        free_memory_mib: view.free_memory_mib(),
        gpus: view.capacity.devices.iter().map(gpu).collect(),
        gpu_fault: view.capacity.gpu_fault.clone(),
        usage: None,
    };
    add_to_machine(&mut machine, &usage);
    machine
}
