//! Renews a rental's lease, which tells its watchdog that the host is there, and reads the traffic
//! and any stop since the last renewal.

use std::time::{Duration, Instant, SystemTime};

use schedhost_core::{Contact, Timestamp};
use schedhost_protocol::{
    machine::{ConfirmRenewal, RenewLease},
    process::ReadStatuses,
};
use serde::{Deserialize, Serialize};
use tokio::{
    sync::{Notify, watch},
    time::{sleep, timeout},
};

use crate::{error::TryError, session::Session, watchdog::NEVER};

/// How long a connection gets to show that it has survived the host's sleep.
const WAKE_TIMEOUT: Duration = Duration::from_secs(5);
const RENEW_NOW_TIMEOUT: Duration = Duration::from_secs(5);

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
        Renewer { session, terms, renewed: &self.renewed, on_contact }
    }
}

/// Renews the lease over one connection.
pub(crate) struct Renewer<'a> {
    session: &'a Session,
    terms: watch::Receiver<Option<LeaseTerms>>,
    renewed: &'a Notify,
    on_contact: &'a (dyn Fn(Contact) + Sync),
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
        let remaining_seconds = terms.expiry.map_or(NEVER.into(), |expiry| {
            (i128::from(expiry.0) - i128::from(now().0)).div_euclid(1000) + 2
        }) as i64;
        let at = now();
        let request = RenewLease { remaining_seconds, nonce: fastrand::u32(..) };
        let renewal = self.session.call(request).await?;
        // The time of the stop comes from its age, since the clocks may differ.
        let stopped_at = renewal.stopped_ago.map(|age| now().before(age));
        // This request does next to nothing, so its time is the link's.
        let asked = Instant::now();
        self.session.call(ReadStatuses(Vec::new())).await?;
        (self.on_contact)(Contact {
            at,
            latency: asked.elapsed(),
            bandwidth: self.session.take_best_rate(),
            received: renewal.received_bytes,
            sent: renewal.sent_bytes,
            stopped_at,
        });
        self.renewed.notify_waiters();
        self.session.call(ConfirmRenewal(renewal.reading)).await
    }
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
