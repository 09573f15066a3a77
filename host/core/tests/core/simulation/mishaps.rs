//! What befalls the host, the network and the machines from outside.

use itertools::Itertools;
use schedhost_core::{Frozen, Input, InstanceStatus, WorkspaceInfo};

use super::{
    machines::End,
    world::{Event, Sight, World},
};

impl World {
    pub fn mishap(&mut self) {
        let pause = self.within(70);
        self.after(pause, Event::Mishap);
        let is_awake = self.host.is_up && self.host.asleep_until <= self.now;
        match self.rng.u8(..20) {
            0..2 if is_awake => _ = self.dies(1.0, Sight::CrashesAtRest),
            2 if is_awake => {
                self.trace(format_args!("the host falls asleep"));
                self.saw(Sight::Naps);
                self.host.asleep_until = self.now + self.within(400);
            }
            3..7 => self.partition(),
            7 => self.intrude(),
            8..10 => self.reboot(),
            10..15 => self.revoke_one(),
            15 => self.provider.out_until = self.now + self.within(300),
            _ if is_awake => self.echo(),
            _ => {}
        }
    }

    /// Most often one that has work.
    fn victim(&mut self) -> Option<String> {
        let busy = self.processes.iter().filter(|process| process.ended(self.now).is_none());
        let on = self.machines.iter().filter(|(_, machine)| machine.is_on);
        let addresses = busy.map(|process| &process.address).chain(on.map(|(address, _)| address));
        self.rng.choice(addresses.collect_vec()).cloned()
    }

    fn partition(&mut self) {
        if let Some(address) = self.victim() {
            let span = self.pick(&[20, 200, 400]);
            self.saw(Sight::Partitions);
            self.cut_off(address, span);
        }
    }

    fn reboot(&mut self) {
        if let Some(address) = self.victim() {
            self.trace(format_args!("{address} reboots"));
            self.saw(Sight::Reboots);
            self.end_processes(&address, None);
            self.cut_off(address, 60);
        }
    }

    /// Somebody else takes a GPU for a while.
    fn intrude(&mut self) {
        let (address, span) = (self.pick(&["a", "b"]), self.within(200));
        self.trace(format_args!("a stranger takes a GPU of {address}"));
        self.machines.get_mut(address).unwrap().strangers.insert(0, "eve".into());
        self.notice(address, 5);
        self.after(span, Event::Heal(address.into()));
    }

    fn cut_off(&mut self, address: String, seconds: u64) {
        self.trace(format_args!("{address} is cut off"));
        self.machines.get_mut(&address).unwrap().is_cut_off = true;
        self.notice(&address, 20);
        let span = self.within(seconds);
        self.after(span, Event::Heal(address));
    }

    fn revoke_one(&mut self) {
        let running = self.provider.live().filter(|sale| sale.status == InstanceStatus::Running);
        let spot = running.filter(|sale| sale.order.offer.spot).map(|sale| sale.address.clone());
        if let Some(address) = self.rng.choice(spot.collect_vec()) {
            let (code, keeps_disk) =
                (self.pick(&[Some(0), Some(1), Some(143), None]), self.rng.bool());
            self.revoke(&address, code, keeps_disk);
        }
    }

    /// Has a member that has been replaced say all that a member can.
    fn echo(&mut self) {
        let Some(&member) = self.rng.choice(&self.witness.replaced) else { return };
        let round = self.disk.jobs[&member.job].training.committed + 1;
        let end = End { at: self.now, code: Some(self.rng.i32(0..2)), is_own: true };
        self.tell(Input::Prepared(member, WorkspaceInfo::default()));
        self.tell(Input::WorkerReady(member, Frozen::default()));
        self.tell(Input::Shared(member, Ok(())));
        self.tell_of_round(member, round);
        self.tell(Input::Checkpointed(member, self.now));
        self.tell_of_end(member, end);
        self.tell(Input::Faulted { member, reason: "an echo".into(), exit_code: None });
    }
}
