//! Provides a test host that keeps one rented machine connected.

use std::{
    sync::{Arc, mpsc},
    time::{Duration, Instant, SystemTime},
};

use schedhost_core::{Contact, Route, Timestamp};
use schedhost_fleet::{Access, LeaseTerms, Login, Machine, MachineEvent, MachineSpec, Rented};
use schedhost_ssh::ensure_key;
use schedhost_test_support::{sshd::Sshd, wait};
use tempfile::TempDir;
use tokio::runtime::Runtime;

pub struct Host {
    pub runtime: Runtime,
    pub machine: Arc<Machine>,
    events: mpsc::Receiver<MachineEvent>,
}

impl Host {
    pub fn connect(rented: &Rented, expiry: Option<Timestamp>) -> Self {
        let runtime = Runtime::new().unwrap();
        let (sender, events) = mpsc::channel();
        let on_event = move |event| {
            sender.send(event).ok();
        };
        let machine = Arc::new(Machine::new("cloud-1", "test", spec(rented, expiry), on_event));
        let maintained = machine.clone();
        runtime.spawn(async move { maintained.maintain().await });
        Self { runtime, machine, events }
    }

    pub fn configure(&self, rented: &Rented, expiry: Option<Timestamp>) {
        self.machine.configure(spec(rented, expiry), Login::default());
    }

    pub fn next(&self) -> MachineEvent {
        self.events.recv_timeout(wait::TIMEOUT).unwrap()
    }

    /// Returns the next event, which must be a contact.
    #[track_caller]
    pub fn contact(&self) -> Contact {
        match self.next() {
            MachineEvent::Contact(contact) => contact,
            other => panic!("{other:?}"),
        }
    }

    pub fn await_up(&self) {
        self.await_event(|event| matches!(event, MachineEvent::Up(_)));
    }

    pub fn await_down(&self, text: &str) {
        self.await_event(
            |event| matches!(event, MachineEvent::Down { why, question: None } if why.contains(text)),
        );
    }

    pub fn await_event(&self, is_wanted: impl Fn(&MachineEvent) -> bool) {
        let began = Instant::now();
        while let event = self.next()
            && !is_wanted(&event)
        {
            assert!(began.elapsed() < wait::TIMEOUT, "still {event:?}");
        }
    }
}

fn spec(rented: &Rented, expiry: Option<Timestamp>) -> MachineSpec {
    let lease = Some(LeaseTerms { expiry, every: Duration::from_millis(200) });
    MachineSpec { lease, ..MachineSpec::new(Access::Rented(rented.clone())) }
}

/// Returns a rental whose files are in `folder`, and whose key `sshd` does not know yet.
pub fn rental(folder: &TempDir, sshd: &Sshd) -> Rented {
    let key = folder.path().join("keys/id");
    ensure_key(&key).unwrap();
    let known_hosts = folder.path().join("known hosts/1");
    Rented { routes: vec![route(sshd, sshd.port())], key, known_hosts, host_keys: Vec::new() }
}

/// Starts a server that accepts the rental's login.
pub fn server() -> (TempDir, Sshd, Rented) {
    let folder = TempDir::new().unwrap();
    let sshd = Sshd::start();
    let rented = rental(&folder, &sshd);
    sshd.authorize(&ensure_key(&rented.key).unwrap());
    (folder, sshd, rented)
}

pub fn route(sshd: &Sshd, port: u16) -> Route {
    Route { user: sshd.user().into(), host: "127.0.0.1".into(), port }
}

pub fn now() -> Timestamp {
    Timestamp(0) + SystemTime::UNIX_EPOCH.elapsed().unwrap()
}
