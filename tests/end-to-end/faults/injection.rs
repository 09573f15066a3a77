//! The faults that the campaign injects into the host, the network, the machines and the jobs.

use std::{fs, thread, time::Duration};

use rustix::process::{Pid, Signal, kill_process};
use schedhost_test_support::wait;

use super::{
    Campaign, MACHINES,
    ledger::{Outage, now},
};
use crate::world::signal_each;

/// A function that injects one fault, and returns whether it found a target.
type Fault = fn(&mut Campaign) -> bool;

const FAULTS: [(&str, Fault); 12] = [
    ("kill -9 of the host", Campaign::kill_host),
    ("kill -9 of the host", Campaign::kill_host),
    ("kill -9 of the host", Campaign::kill_host),
    ("kill -9 of the host", Campaign::kill_host),
    ("kill -9 of a job's process", Campaign::kill_program),
    ("kill -9 of a container", Campaign::kill_container),
    ("kill -9 of sshd", Campaign::kill_sshd),
    ("kill -9 of all on a machine", Campaign::kill_machine),
    ("dropped connection", Campaign::drop_connection),
    ("dropped connection", Campaign::drop_connection),
    ("stalled connection", Campaign::stall_connection),
    ("partition", Campaign::partition),
];

impl Campaign {
    /// Injects the next fault. Each batch of twelve has every kind of fault, in a random order.
    pub fn inject_fault(&mut self) {
        if self.pending_faults.is_empty() {
            // Each new host waits for the whole `settle` time on an unconfirmed cloud order, and
            // few hosts would live that long between faults.
            wait::until("no order is in doubt", || {
                self.rentals().iter().all(|rental| rental["state"] != "ordering")
            });
            self.pending_faults = Vec::from_iter(0..FAULTS.len());
            self.rng.shuffle(&mut self.pending_faults);
        }
        let (name, inject) = FAULTS[self.pending_faults.pop().unwrap()];
        let found_target = inject(self);
        if found_target {
            println!("{:.3} {name}", now());
            *self.injected_counts.entry(name).or_default() += 1;
        }
    }

    /// Kills the host along with its clients, which would otherwise take its place at once.
    fn kill_host(&mut self) -> bool {
        let program = fs::canonicalize(env!("CARGO_BIN_EXE_schedhost")).unwrap();
        self.kill_all(|pid| {
            fs::read_link(format!("/proc/{pid}/exe")).is_ok_and(|path| path == program)
        });
        self.host.take().unwrap().finish();
        self.sleep_up_to(1500);
        true
    }

    fn kill_program(&mut self) -> bool {
        let programs = self.programs();
        let Some(pid) = self.rng.choice(programs) else { return false };
        kill_process(pid, Signal::KILL).is_ok()
    }

    /// Returns the jobs' own processes, except for those in containers.
    pub fn programs(&self) -> Vec<Pid> {
        let is_program =
            |pid: &Pid| read_proc_file(*pid, "cmdline").starts_with("python3\0witness.py");
        self.world.processes().into_iter().filter(is_program).collect()
    }

    /// Kills one container: a rented machine, or one that the `docker` launcher started.
    fn kill_container(&mut self) -> bool {
        let mut containers = self.world.containers();
        self.rng.shuffle(&mut containers);
        for name in containers {
            let output = self.world.program("docker").arg("kill").arg(name).output().unwrap();
            if output.status.success() {
                return true;
            }
        }
        false
    }

    fn kill_sshd(&mut self) -> bool {
        self.record_outage(|campaign, machine| campaign.machines[machine].server.restart())
    }

    /// Kills every process on a machine as a power cut does, so that none sees the others exit.
    fn kill_machine(&mut self) -> bool {
        self.record_outage(|campaign, machine| {
            let server = &campaign.machines[machine].server;
            let home = format!("HOME={}\0", server.home().display());
            server.stop();
            campaign.kill_all(|pid| read_proc_file(pid, "environ").contains(&home));
            server.restart();
        })
    }

    fn drop_connection(&mut self) -> bool {
        self.record_outage(|campaign, machine| campaign.machines[machine].relay.cut())
    }

    fn stall_connection(&mut self) -> bool {
        self.record_outage(|campaign, machine| {
            campaign.machines[machine].relay.stall();
            campaign.sleep_up_to(2000);
            campaign.machines[machine].relay.cut();
            campaign.machines[machine].relay.restore();
        })
    }

    /// Cuts a machine off, usually for longer than `lost_after`. Half of the time, the host is also
    /// killed and restarted in the middle.
    fn partition(&mut self) -> bool {
        self.record_outage(|campaign, machine| {
            campaign.machines[machine].relay.refuse();
            campaign.machines[machine].relay.cut();
            campaign.sleep_up_to(4000);
            if campaign.rng.bool() {
                campaign.kill_host();
                campaign.host = Some(campaign.world.serve());
            }
            campaign.sleep_up_to(4000);
            campaign.machines[machine].relay.restore();
        })
    }

    /// Runs `disturb` on a random machine, and records that time as an outage of the machine.
    fn record_outage(&mut self, disturb: impl FnOnce(&mut Self, usize)) -> bool {
        let machine = self.rng.usize(..MACHINES.len());
        let from = now();
        disturb(self, machine);
        self.outages.push(Outage { machine: MACHINES[machine], from, until: now() });
        true
    }

    fn kill_all(&self, is_target: impl Fn(Pid) -> bool) {
        let signal_all = |signal| {
            let targets = self.world.processes().into_iter().filter(|&pid| is_target(pid));
            signal_each(targets, signal)
        };
        signal_all(Signal::STOP);
        wait::until("they are dead", || signal_all(Signal::KILL) == 0);
    }

    fn sleep_up_to(&mut self, max_ms: u64) {
        thread::sleep(Duration::from_millis(self.rng.u64(..max_ms)));
    }
}

/// Returns the text of a file in the process's `/proc` folder, which is empty once it has gone.
fn read_proc_file(pid: Pid, file: &str) -> String {
    String::from_utf8_lossy(&fs::read(format!("/proc/{pid}/{file}")).unwrap_or_default()).into()
}
