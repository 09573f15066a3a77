//! Tells the host which processes use the GPUs.

use std::{
    sync::{Arc, Mutex, Once},
    thread,
    time::Duration,
};

use schedhost_protocol::{Event, machine::GpuProcess};

use crate::{
    environment::base::Environment,
    failure::{Result, lock},
    process::run::capture,
};

const CHECK_INTERVAL: Duration = Duration::from_secs(5);
const TIMEOUT: Duration = Duration::from_secs(30);
/// These two limits keep the event within one frame.
const MAX_PROCESSES: usize = 512;
const MAX_FIELD_CHARS: usize = 100;

pub struct GpuWatcher {
    send: Box<dyn Fn(Event) + Send + Sync>,
    /// The last list that was sent. The lock is held during a check, so that events keep their order.
    last_sent: Mutex<Vec<GpuProcess>>,
    start: Once,
}

impl GpuWatcher {
    pub fn new(send: Box<dyn Fn(Event) + Send + Sync>) -> Arc<Self> {
        Arc::new(Self { send, last_sent: Mutex::default(), start: Once::new() })
    }

    /// Sends the list now, and from then on whenever it changes.
    pub fn check_now(self: &Arc<Self>) -> Result {
        self.start.call_once(|| {
            let watcher = self.clone();
            thread::spawn(move || watcher.keep_checking());
        });
        self.check(true)
    }

    fn keep_checking(&self) {
        loop {
            thread::sleep(CHECK_INTERVAL);
            self.check(false).ok();
        }
    }

    fn check(&self, is_requested: bool) -> Result {
        let mut last_sent = lock(&self.last_sent);
        let processes = list_processes(&Environment::of_machine())?;
        if is_requested || processes != *last_sent {
            (self.send)(Event::GpuProcesses(processes.clone()));
            *last_sent = processes;
        }
        Ok(())
    }
}

fn list_processes(environment: &Environment) -> Result<Vec<GpuProcess>> {
    let query = "--query-compute-apps=gpu_uuid,pid,used_memory,process_name";
    let argv = ["nvidia-smi", query, "--format=csv,noheader,nounits"];
    let table = capture(environment, &argv, TIMEOUT)?;
    let mut processes: Vec<_> = table.lines().filter_map(parse).take(MAX_PROCESSES).collect();
    for process in &mut processes {
        // A static binary cannot use the machine's name services, so `ps` looks the user up.
        let argv = ["ps", "-o", "user=", "-p", &process.pid.to_string()];
        process.user = shorten(&capture(environment, &argv, TIMEOUT).unwrap_or_default());
    }
    Ok(processes)
}

/// Parses `GPU-1a2b, 4242, 312, /usr/bin/python3`.
fn parse(line: &str) -> Option<GpuProcess> {
    let mut fields = line.splitn(4, ',').map(str::trim);
    Some(GpuProcess {
        uuid: shorten(fields.next()?),
        pid: fields.next()?.parse().unwrap_or(0),
        memory_mib: fields.next().and_then(|memory| memory.parse().ok()),
        command: fields.next().unwrap_or_default().chars().take(3 * MAX_FIELD_CHARS).collect(),
        user: String::new(),
    })
}

fn shorten(field: &str) -> String {
    field.trim().chars().take(MAX_FIELD_CHARS).collect()
}
