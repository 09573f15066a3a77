//! Renews a rental's lease, which tells its watchdog that the host is there, and reads the traffic
//! and any stop since the last renewal.

use std::time::{Duration, Instant, SystemTime};

use itertools::Itertools;
use schedhost_core::{Contact, Timestamp};
use serde::{Deserialize, Serialize};
use tokio::{
    sync::{Notify, watch},
    time::{sleep, timeout},
};

use crate::{
    Error,
    error::TryError,
    quote::sh,
    session::{Lane, Session},
    shell::{Shell, Sink},
    watchdog::NEVER,
};

/// How long a connection gets to show that it has survived the host's sleep.
const WAKE_TIMEOUT: Duration = Duration::from_secs(5);
const RENEW_NOW_TIMEOUT: Duration = Duration::from_secs(5);
/// Prefixes of interfaces whose traffic stays on the machine, or is counted again where it leaves.
const INTERNAL_INTERFACES: [&str; 6] = ["docker", "br-", "veth", "virbr", "cni", "podman"];

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct LeaseTerms {
    /// When the machine is to destroy itself.
    pub expiry: Option<Timestamp>,
    /// The pause between renewals.
    pub every: Duration,
}

/// A machine's lease, which outlasts its connections. Only a rental has terms.
pub(crate) struct Lease {
    terms: watch::Sender<Option<LeaseTerms>>,
    renewed: Notify,
}

impl Lease {
    pub fn new(terms: Option<LeaseTerms>) -> Self {
        Self { terms: watch::Sender::new(terms), renewed: Notify::new() }
    }

    /// Replaces the terms. If they differ, the lease is renewed at once.
    pub fn set_terms(&self, terms: Option<LeaseTerms>) {
        self.terms.send_if_modified(|known| std::mem::replace(known, terms) != terms);
    }

    /// Returns the pause between renewals.
    pub fn period(&self) -> Option<Duration> {
        self.terms.borrow().map(|terms| terms.every)
    }

    /// Asks for a renewal, and waits a short while for it to be reported.
    pub async fn renew_now(&self) {
        if self.period().is_some() {
            let renewed = self.renewed.notified();
            self.terms.send_modify(|_| ());
            timeout(RENEW_NOW_TIMEOUT, renewed).await.ok();
        }
    }

    /// Returns the renewer for one session. It reports each renewal to `on_contact`.
    pub fn renewer<'a>(
        &'a self,
        session: &'a Session,
        on_contact: &'a (dyn Fn(Contact) + Sync),
    ) -> Renewer<'a> {
        let terms = self.terms.subscribe();
        Renewer { session, terms, renewed: &self.renewed, on_contact, shell: None }
    }
}

/// Renews the lease over one connection, in a shell of its own that no other work can block.
pub(crate) struct Renewer<'a> {
    session: &'a Session,
    terms: watch::Receiver<Option<LeaseTerms>>,
    renewed: &'a Notify,
    on_contact: &'a (dyn Fn(Contact) + Sync),
    shell: Option<Shell>,
}

impl Renewer<'_> {
    /// Renews the lease at each period and each change of terms, until the connection is lost.
    pub async fn run(mut self) -> TryError {
        loop {
            let every = self.terms.borrow().map(|terms| terms.every);
            let has_slept = tokio::select! {
                () = sleep(every.unwrap_or_default()), if every.is_some() => false,
                () = host_wakes(), if every.is_some() => true,
                _ = self.terms.changed() => false,
            };
            let overdue = async {
                if !has_slept {
                    host_wakes().await;
                }
                sleep(WAKE_TIMEOUT).await;
            };
            let renewed = tokio::select! {
                renewed = self.renew() => renewed,
                () = overdue => Err(TryError::link("the connection died while the host slept")),
            };
            if let Err(error) = renewed {
                return error;
            }
        }
    }

    /// Renews the lease once, if the machine has one.
    pub async fn renew(&mut self) -> Result<(), TryError> {
        let Some(terms) = *self.terms.borrow_and_update() else { return Ok(()) };
        // The time is rounded up, so that neither clock's fraction of a second makes the expiry
        // early.
        let remaining = terms.expiry.map_or(NEVER.into(), |expiry| {
            (i128::from(expiry.0) - i128::from(now().0)).div_euclid(1000) + 2
        });
        let at = now();
        let settings = sh!("remaining={} nonce={}\n", remaining, fastrand::u32(..));
        let output = self.request(&(settings + include_str!("../sh/lease.sh"))).await?;
        let (reading, contact) = parse(&output, now())
            .ok_or_else(|| Error::invalid_reply("renewing the lease got an invalid reply"))?;

        let asked = Instant::now();
        self.request(":").await?;
        let latency = asked.elapsed();
        let bandwidth = self.session.take_best_rate();
        (self.on_contact)(Contact { at, latency, bandwidth, ..contact });
        self.renewed.notify_waiters();

        // The reading is saved only now, so that the next reply repeats what a lost one held.
        let TrafficReading { boot, bytes: [received, sent] } = reading;
        let save_reading = sh!(
            r#"cd .schedhost; printf '%-120s\n' {} 1<>traffic || :
            printf '%4096s' '' 1<>stopped-at || :"#,
            format!("{boot} {received} {sent}")
        );
        self.request(&save_reading).await.map(drop)
    }

    async fn request(&mut self, script: &str) -> Result<String, TryError> {
        let shell = match &mut self.shell {
            Some(shell) => shell,
            none => none.insert(self.session.new_shell().await?),
        };
        let mut output = Vec::new();
        let sink = Sink { writer: &mut output, limit: 1 << 20 };
        shell.run(script, sink, Lane::Quick.stall_timeout()).await??;
        Ok(String::from_utf8_lossy(&output).into_owned())
    }
}

/// A machine's traffic counters.
struct TrafficReading {
    /// An id that changes whenever the counters restart from zero.
    boot: String,
    /// The bytes received and the bytes sent.
    bytes: [u64; 2],
}

/// Reads the output of `sh/lease.sh`.
fn parse(output: &str, now: Timestamp) -> Option<(TrafficReading, Contact)> {
    let (head, last, note, devices) = output.split('\0').collect_tuple()?;
    let (clock, boot) = head.split_whitespace().collect_tuple()?;
    let clock = clock.parse::<u64>().ok()?;
    let bytes = counters(devices);

    let last = last.split_whitespace().collect_tuple().and_then(|(boot, received, sent)| {
        Some(TrafficReading {
            boot: boot.into(),
            bytes: [received.parse().ok()?, sent.parse().ok()?],
        })
    });
    let at_stop = counters(note);
    let [received, sent] = [0, 1].map(|direction| match &last {
        None => 0,
        Some(last) if last.boot == boot => bytes[direction].saturating_sub(last.bytes[direction]),
        Some(last) => at_stop[direction]
            .saturating_sub(last.bytes[direction])
            .saturating_add(bytes[direction]),
    });

    // The time of the stop comes from its age, since the clocks may differ. It is never too early,
    // which would hide a cost.
    let noted = note.split_whitespace().next().and_then(|time| time.parse::<u64>().ok());
    let age = noted.map(|noted| Duration::from_secs(clock.saturating_sub(noted).saturating_sub(1)));
    let stopped_at = age.map(|age| now.before(age));
    let contact = Contact { received, sent, stopped_at, ..Contact::default() };
    Some((TrafficReading { boot: boot.into(), bytes }, contact))
}

/// Sums the bytes received and sent over the lines of `/proc/net/dev`.
fn counters(devices: &str) -> [u64; 2] {
    let is_internal = |name: &str| {
        name == "lo" || INTERNAL_INTERFACES.iter().any(|prefix| name.starts_with(prefix))
    };
    let interface = |line: &str| {
        let (_, numbers) = line.split_once(':').filter(|(name, _)| !is_internal(name.trim()))?;
        let mut numbers = numbers.split_whitespace().map(str::parse::<u64>);
        Some([numbers.next()?.ok()?, numbers.nth(7)?.ok()?])
    };
    let add = |sum: [u64; 2], more: [u64; 2]| {
        [0, 1].map(|direction| sum[direction].saturating_add(more[direction]))
    };
    devices.lines().filter_map(interface).fold([0, 0], add)
}

/// Returns when the host wakes from suspension, during which timers stop but the date does not.
async fn host_wakes() {
    loop {
        let before = SystemTime::now();
        sleep(Duration::from_secs(1)).await;
        if before.elapsed().is_ok_and(|passed| passed > Duration::from_secs(10)) {
            return;
        }
    }
}

fn now() -> Timestamp {
    Timestamp(0) + SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn devices(received: u64, sent: u64) -> String {
        let line = |name| format!("{name:>6}:{received} 1 0 0 0 0 0 0 {sent} 1 0 0 0 0 0 0\n");
        let lines = ["lo", "eth0", "docker0", "br-1f", "veth9"].map(line).concat();
        format!("Inter-|   Receive |  Transmit\n face |bytes packets|bytes packets\n{lines}")
    }

    fn contact(last: &str, note: &str) -> Contact {
        let output = format!("5000 b/1\n\0{last}\0{note}\0{}", devices(700, 90));
        parse(&output, Timestamp(900_000)).unwrap().1
    }

    #[test]
    fn fuzz_leases() {
        let note = format!("4899\n{}", devices(4000, 1001));
        let sample = format!("5000 b/1\n\0b/0 1000 1000\0{note}\0{}", devices(700, 90));
        schedhost_test_support::fuzz::run(2000, &[sample], |output| {
            let now = Timestamp(900_000);
            let parsed = parse(&String::from_utf8_lossy(output), now);
            parsed.inspect(|(_, contact)| assert!(contact.stopped_at <= Some(now))).is_some()
        });
    }

    #[test]
    fn traffic_counts_from_the_first_contact_and_only_on_outer_interfaces() {
        assert_eq!(contact("", ""), Contact::default());
        let later = contact("b/1 200 50   \n", "    ");
        assert_eq!(later, Contact { received: 500, sent: 40, ..Contact::default() });
    }

    #[test]
    fn a_restart_loses_neither_the_traffic_before_the_stop_nor_its_time() {
        let Contact { received, sent, stopped_at, .. } =
            contact("b/0 1000 1000", &format!("4899   \n{}   ", devices(4000, 1001)));
        assert_eq!((received, sent, stopped_at), (3700, 91, Some(Timestamp(800_000))));
        let unplanned = contact("b/0 1000 1000", "-");
        assert_eq!((unplanned.received, unplanned.stopped_at), (700, None));
    }
}
