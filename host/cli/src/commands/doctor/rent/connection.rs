//! The connection to a test rental, made in the same way as the scheduler's.

use std::{
    sync::{Arc, mpsc},
    time::Duration,
};

use schedhost_core::{Instance, Timestamp};
use schedhost_fleet::{Checkup, Login, Machine, MachineEvent, MachineSpec, Rented};
use tokio::task::JoinHandle;

use super::context::Context;

/// A connection that keeps trying to log in, and stays connected, until it is dropped.
pub struct Connection {
    pub checkup: Checkup,
    events: mpsc::Receiver<MachineEvent>,
    task: JoinHandle<()>,
    /// Why the latest login failed.
    pub last_error: Option<String>,
}

impl Connection {
    pub fn open(context: &Context, instance: &Instance, expiry: Option<Timestamp>) -> Self {
        let (sender, events) = mpsc::channel();
        let spec = spec(context, instance, expiry);
        let on_event = move |event| {
            sender.send(event).ok();
        };
        let machine = Arc::new(Machine::new("doctor", "", spec, on_event));
        let kept = machine.clone();
        let task = tokio::spawn(async move { kept.maintain().await });
        Self { checkup: Checkup(machine), events, task, last_error: None }
    }

    /// Switches to the instance's current addresses and host keys, and tries them at once.
    pub fn update(&self, context: &Context, instance: &Instance, expiry: Option<Timestamp>) {
        self.checkup.0.configure(spec(context, instance, expiry), Login::default());
        self.checkup.0.retry_now();
    }

    /// Consumes the pending machine events. Returns whether a login has succeeded since the last
    /// call.
    pub fn poll_login(&mut self) -> bool {
        let mut has_logged_in = false;
        for event in self.events.try_iter() {
            match event {
                MachineEvent::Up(_) => has_logged_in = true,
                MachineEvent::Down { why, .. } => self.last_error = Some(why),
                _ => {}
            }
        }
        has_logged_in
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.task.abort();
    }
}

fn spec(context: &Context, instance: &Instance, expiry: Option<Timestamp>) -> MachineSpec {
    let access = Rented {
        routes: instance.routes.clone(),
        key: context.key_file(),
        known_hosts: context.scratch.join("known_hosts"),
        host_keys: instance.host_keys.clone(),
    };
    MachineSpec::rented(access, expiry, Duration::from_secs(30))
}
