//! What is done to the host, the network, the machines and the jobs.

use std::{fs, thread, time::Duration};

use rustix::process::{Pid, Signal, kill_process};
use schedhost_test_support::wait;

use super::{
    Campaign, MACHINES,
    ledger::{Outage, now},
};

/// Each says whether it found a target.
type Blow = fn(&mut Campaign) -> bool;

const BLOWS: [(&str, Blow); 12] = [
    ("kill -9 of the host", Campaign::kill_host),
    ("kill -9 of the host", Campaign::kill_host),
    ("kill -9 of the host", Campaign::kill_host),
    ("kill -9 of the host", Campaign::kill_host),
    ("kill -9 of a job's process", Campaign::kill_program),
    ("kill -9 of a container", Campaign::kill_container),
    ("kill -9 of sshd", Campaign::kill_sshd),
    ("kill -9 of all on a machine", Campaign::kill_machine),
    ("dropped connection", Campaign::cut),
    ("dropped connection", Campaign::cut),
    ("stalled connection", Campaign::stall),
    ("partition", Campaign::partition),
];

impl Campaign {
    /// Each dozen blows has every kind, in an order of its own.
    pub fn strike(&mut self) {
        if self.deck.is_empty() {
            // Each new host waits all of `settle` for an order in doubt, and few would live so long.
            wait::until("no order is in doubt", || {
                self.rentals().iter().all(|rental| rental["state"] != "ordering")
            });
            self.deck = Vec::from_iter(0..BLOWS.len());
            self.rng.shuffle(&mut self.deck);
        }
        let (name, blow) = BLOWS[self.deck.pop().unwrap()];
        if blow(self) {
            println!("{:.3} {name}", now());
            *self.dealt.entry(name).or_default() += 1;
        }
    }

    /// With its clients, which would otherwise take its place at once.
    fn kill_host(&mut self) -> bool {
        let program = fs::canonicalize(env!("CARGO_BIN_EXE_schedhost")).unwrap();
        self.kill_all(|pid| {
            fs::read_link(format!("/proc/{pid}/exe")).is_ok_and(|it| it == program)
        });
        self.host.take().unwrap().finish();
        self.pause(1500);
        true
    }

    fn kill_program(&mut self) -> bool {
        let programs = self.programs();
        self.rng.choice(programs).is_some_and(|pid| kill_process(pid, Signal::KILL).is_ok())
    }

    /// The jobs' own processes, but for those in containers.
    pub fn programs(&self) -> Vec<Pid> {
        let is_program = |pid: &Pid| detail(*pid, "cmdline").starts_with("python3\0witness.py");
        self.world.processes().into_iter().filter(is_program).collect()
    }

    /// A rented machine, or one that the `docker` launcher started.
    fn kill_container(&mut self) -> bool {
        let mut containers = self.world.containers();
        self.rng.shuffle(&mut containers);
        let kill = |name| self.world.program("docker").arg("kill").arg(name).output().unwrap();
        containers.into_iter().any(|name| kill(name).status.success())
    }

    fn kill_sshd(&mut self) -> bool {
        self.outage(|campaign, machine| campaign.machines[machine].0.restart())
    }

    /// As a power cut does, so that nothing sees the others go.
    fn kill_machine(&mut self) -> bool {
        self.outage(|campaign, machine| {
            let (server, _) = &campaign.machines[machine];
            let home = format!("HOME={}\0", server.home().display());
            server.stop();
            campaign.kill_all(|pid| detail(pid, "environ").contains(&home));
            server.restart();
        })
    }

    fn cut(&mut self) -> bool {
        self.outage(|campaign, machine| campaign.machines[machine].1.cut())
    }

    fn stall(&mut self) -> bool {
        self.outage(|campaign, machine| {
            campaign.machines[machine].1.stall();
            campaign.pause(2000);
            campaign.machines[machine].1.cut();
            campaign.machines[machine].1.restore();
        })
    }

    /// It mostly outlasts `lost_after`, and every other one has a new host come in the middle.
    fn partition(&mut self) -> bool {
        self.outage(|campaign, machine| {
            campaign.machines[machine].1.refuse();
            campaign.machines[machine].1.cut();
            campaign.pause(4000);
            if campaign.rng.bool() {
                campaign.kill_host();
                campaign.host = Some(campaign.world.serve());
            }
            campaign.pause(4000);
            campaign.machines[machine].1.restore();
        })
    }

    fn outage(&mut self, disturb: impl FnOnce(&mut Self, usize)) -> bool {
        let (machine, from) = (self.rng.usize(..MACHINES.len()), now());
        disturb(self, machine);
        self.outages.push(Outage { machine: MACHINES[machine], from, until: now() });
        true
    }

    fn kill_all(&self, is_target: impl Fn(Pid) -> bool) {
        let signal_all = |signal| {
            let targets = self.world.processes().into_iter().filter(|&pid| is_target(pid));
            targets.filter(|&pid| kill_process(pid, signal).is_ok()).count()
        };
        signal_all(Signal::STOP);
        wait::until("they are dead", || signal_all(Signal::KILL) == 0);
    }

    fn pause(&mut self, most_ms: u64) {
        thread::sleep(Duration::from_millis(self.rng.u64(..most_ms)));
    }
}

/// Empty, if the process has gone.
fn detail(pid: Pid, file: &str) -> String {
    String::from_utf8_lossy(&fs::read(format!("/proc/{pid}/{file}")).unwrap_or_default()).into()
}
