//! Decides what follows from a provider's description of a rental's instance.

use super::{lifecycle::Lifecycle, login::Login};
use crate::{
    Cause, Fault, InstanceStatus, Rental, RentalStage, dollars, format_duration,
    provisioner::outputs::REVOKED_REASON,
};

/// The factor by which a machine's price may exceed that of its order. Providers round prices, and
/// charge for disks separately.
const PRICE_TOLERANCE: f64 = 1.02;

/// A machine that is still stopped after this many polls is told to start once more.
const START_POLLS: u32 = 8;

/// A way in which a machine differs from its order, so that the budget's reservations would not
/// hold for it. Each message follows the machine's name.
#[derive(Debug, thiserror::Error)]
pub enum OrderMismatch {
    #[error("costs {} an hour, not the {} agreed", dollars(*.price), dollars(*.ordered))]
    Price { price: f64, ordered: f64 },
    #[error("is a spot machine, though it was ordered on demand")]
    Spot,
}

pub fn find_mismatch(rental: &Rental) -> Option<OrderMismatch> {
    let instance = rental.instance.as_ref()?;
    if let Some(price) = instance.price.filter(|price| *price > rental.price * PRICE_TOLERANCE) {
        return Some(OrderMismatch::Price { price, ordered: rental.price });
    }
    (instance.spot == Some(true) && !rental.cloud_offer.offer.spot).then_some(OrderMismatch::Spot)
}

/// What is to be done about an instance's status.
pub enum Reaction {
    Wait,
    /// The machine is gone, and its lease had run out.
    EndAsExpired,
    /// The machine is gone, though its lease had not run out.
    EndAsRevoked,
    HandleRefusal(Fault),
    FailToStart(Cause, String),
    Lose(Cause, String),
    Destroy,
    Restart,
    AwaitLogin,
    /// The machine runs, so its lease applies.
    EnforceLease,
}

pub fn choose_reaction(lifecycle: &Lifecycle, login: &Login, status: InstanceStatus) -> Reaction {
    let rental = lifecycle.rental();
    let rules = lifecycle.rules();
    let was_ever_ready = rental.times.ready.is_some();
    let observed_at = lifecycle.calls().observed_at().unwrap_or(lifecycle.now());
    // A machine that was slow to restart gets as long for its download as its watchdog waits.
    let is_overdue = rental.lease.is_some_and(|lease| lease.reserved_until <= observed_at)
        && lifecycle.stage_began() + rules.boot_grace() <= observed_at;
    match (rental.stage, status) {
        (_, InstanceStatus::Gone) if has_expired(lifecycle) => Reaction::EndAsExpired,
        (_, InstanceStatus::Gone) => Reaction::EndAsRevoked,
        (RentalStage::Releasing, _) => Reaction::Wait,
        (_, InstanceStatus::Failed(fault)) if !was_ever_ready => Reaction::HandleRefusal(fault),
        (_, InstanceStatus::Failed(fault)) => {
            Reaction::Lose(Cause::Failed, format!("broke down: {fault}"))
        }
        (_, InstanceStatus::Stopped) => react_to_stop(lifecycle),
        (RentalStage::Stopped, _) if !rental.awaits_restart_money() => Reaction::AwaitLogin,
        (RentalStage::Starting | RentalStage::Stopped, _) if was_ever_ready => Reaction::Wait,
        (RentalStage::Draining, InstanceStatus::Running) if is_overdue => Reaction::Destroy,
        (RentalStage::Starting, InstanceStatus::Unreachable) => {
            Reaction::FailToStart(Cause::Failed, "went offline while it started".into())
        }
        (RentalStage::Starting, _) => Reaction::Wait,
        _ => match login {
            // The provider answers, so the host's own network is not what is down.
            Login::Failing { since, reason } if *since + rules.lost_after <= observed_at => {
                let silence = format_duration(rules.lost_after);
                Reaction::Lose(Cause::Failed, format!("did not respond for {silence}: {reason}"))
            }
            _ => Reaction::EnforceLease,
        },
    }
}

fn react_to_stop(lifecycle: &Lifecycle) -> Reaction {
    let rental = lifecycle.rental();
    let was_ever_ready = rental.times.ready.is_some();
    let stopped_itself = may_have_stopped_itself(lifecycle);
    let is_in_use = rental.current_assignments().next().is_some();
    match rental.stage {
        RentalStage::Stopped => Reaction::Restart,
        // The machine was told to start, but is still stopped. It may have stopped itself again, so
        // it is started once more, within the same timeout.
        RentalStage::Starting if was_ever_ready && lifecycle.calls().tries() > START_POLLS => {
            Reaction::Restart
        }
        RentalStage::Starting if was_ever_ready => Reaction::Wait,
        RentalStage::Ready if stopped_itself && is_in_use => Reaction::Restart,
        // The machine would have been destroyed by now if nothing were left to download.
        RentalStage::Draining if stopped_itself => Reaction::Restart,
        _ if was_ever_ready => Reaction::Lose(Cause::Revoked, REVOKED_REASON.into()),
        _ if rental.cloud_offer.offer.spot => {
            Reaction::FailToStart(Cause::Revoked, REVOKED_REASON.into())
        }
        _ => Reaction::FailToStart(Cause::Failed, "stopped before it ever ran".into()),
    }
}

/// Returns whether the status shows that the provider took the machine back while it drained.
pub fn is_revoked_while_draining(lifecycle: &Lifecycle, status: &InstanceStatus) -> bool {
    lifecycle.stage() == RentalStage::Draining
        && matches!(status, InstanceStatus::Gone | InstanceStatus::Stopped)
        && !has_expired(lifecycle)
        && !may_have_stopped_itself(lifecycle)
}

fn has_expired(lifecycle: &Lifecycle) -> bool {
    lifecycle.rental().lease.is_some_and(|lease| lease.expiry <= lifecycle.now())
}

/// Returns whether a reported stop may be the machine's own doing, and not a revocation.
fn may_have_stopped_itself(lifecycle: &Lifecycle) -> bool {
    let rental = lifecycle.rental();
    let now = lifecycle.now();
    let Some(last_contact) = rental.times.last_contact else { return false };
    let has_expired = rental.lease.is_some_and(|lease| {
        // The machine still obeys its former expiry if it has not been reached since then.
        let former = lease.former_expiry.filter(|former| last_contact <= *former);
        former.map_or(lease.expiry, |former| former.min(lease.expiry)) <= now
    });
    has_expired || last_contact + lifecycle.rules().unattended <= now
}
