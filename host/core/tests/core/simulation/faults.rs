//! Injects random faults into the host, the network, the machines and the provider.

use itertools::Itertools;
use schedhost_core::{Frozen, Input, InstanceStatus, WorkspaceInfo};

use super::{
    machines::ProcessEnd,
    world::{Counter, Event, World},
};

impl World {
    pub fn inject_fault(&mut self) {
        let pause = self.draw_duration(70);
        self.schedule(pause, Event::InjectFault);
        if self.external.is_used {
            self.inject_external_fault();
        }
        let is_awake = self.host.is_up && self.host.asleep_until <= self.now;
        match self.rng.u8(..20) {
            0..2 if is_awake => {
                self.maybe_crash(1.0, Counter::CrashesWhileIdle);
            }
            2 if is_awake => {
                self.trace(format_args!("the host falls asleep"));
                self.increment(Counter::HostSleeps);
                self.host.asleep_until = self.now + self.draw_duration(400);
            }
            3..7 => self.partition(),
            7 => self.occupy_gpu(),
            8..10 => self.reboot(),
            10..15 => self.revoke_one(),
            15 => self.provider.outage_until = self.now + self.draw_duration(300),
            _ if is_awake => self.send_stale_messages(),
            _ => {}
        }
    }

    /// Picks the address of a machine to disturb. Machines that have work are more likely.
    fn pick_victim(&mut self) -> Option<String> {
        let busy = self.processes.iter().filter(|process| process.ended(self.now).is_none());
        let on = self.machines.iter().filter(|(_, machine)| machine.is_on);
        let addresses = busy.map(|process| &process.address).chain(on.map(|(address, _)| address));
        self.rng.choice(addresses.collect_vec()).cloned()
    }

    fn partition(&mut self) {
        if let Some(address) = self.pick_victim() {
            let span = self.pick(&[20, 200, 400]);
            self.increment(Counter::Partitions);
            self.cut_off(address, span);
        }
    }

    fn reboot(&mut self) {
        if let Some(address) = self.pick_victim() {
            self.trace(format_args!("{address} reboots"));
            self.increment(Counter::Reboots);
            self.end_processes(&address, None);
            self.cut_off(address, 60);
        }
    }

    /// Lets another user's process take a GPU for a while.
    fn occupy_gpu(&mut self) {
        let address = self.pick(&["a", "b"]);
        let span = self.draw_duration(200);
        self.trace(format_args!("a stranger takes a GPU of {address}"));
        self.machines.get_mut(address).unwrap().foreign_users.insert(0, "eve".into());
        self.schedule_probe(address, 5);
        self.schedule(span, Event::Heal(address.into()));
    }

    fn cut_off(&mut self, address: String, seconds: u64) {
        self.trace(format_args!("{address} is cut off"));
        self.machines.get_mut(&address).unwrap().is_cut_off = true;
        self.schedule_probe(&address, 20);
        let span = self.draw_duration(seconds);
        self.schedule(span, Event::Heal(address));
    }

    fn revoke_one(&mut self) {
        let running = self.provider.live().filter(|vm| vm.status == InstanceStatus::Running);
        let spot = running.filter(|vm| vm.order.offer.spot).map(|vm| vm.address.clone());
        if let Some(address) = self.rng.choice(spot.collect_vec()) {
            let code = self.pick(&[Some(0), Some(1), Some(143), None]);
            let keeps_disk = self.rng.bool();
            self.revoke(&address, code, keeps_disk);
        }
    }

    /// Makes a member that has been replaced send every kind of message that a member can send.
    fn send_stale_messages(&mut self) {
        let Some(&member) = self.rng.choice(&self.observer.replaced) else { return };
        let round = self.disk.jobs[&member.job].training.committed + 1;
        let end = ProcessEnd { at: self.now, code: Some(self.rng.i32(0..2)), is_voluntary: true };
        self.send_input(Input::Prepared(member, WorkspaceInfo::default()));
        self.send_input(Input::WorkerReady(member, Frozen::default()));
        self.send_input(Input::Shared(member, Ok(())));
        self.report_round(member, round);
        self.send_input(Input::Checkpointed(member, self.now));
        self.report_exit(member, end);
        self.send_input(Input::Faulted { member, reason: "an echo".into(), exit_code: None });
    }
}
