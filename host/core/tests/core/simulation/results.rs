//! The check that no rented machine goes while it has results that the host could have downloaded.

use std::time::Duration;

use schedhost_core::{Enforcer, InstanceStatus, Purpose, Rental, RentalStage};

use super::{
    invariants::{Invariant, hold},
    machines::Process,
    provider::Sale,
    world::{Sight, World},
};

/// How long the host may take to notice that the network to a machine has come back.
const RECONNECTION: Duration = Duration::from_mins(1);

impl World {
    /// Judges a rental's record just before it is stored, if it says that the machine is to go.
    pub fn check_destruction(&mut self, rental: &Rental) {
        self.tally.count(Sight::ParkedMachines, rental.is_parked().into());
        let before = self.disk.rentals.get(&rental.id);
        let is_kept =
            |it: &Rental| !matches!(it.stage, RentalStage::Releasing | RentalStage::Ended);
        let Some(before) = before.filter(|before| is_kept(before) && !is_kept(rental)) else {
            return;
        };
        let was_parked = before.is_parked();
        let Some(index) = rental.instance.as_ref().and_then(|it| self.machines[&it.id].sale) else {
            return;
        };
        let sale = &self.provider.sales[index];
        let is_stray = sale.is_stray;
        // A machine that cannot stop must be destroyed, or it would bill without end.
        let cannot_stop = rental.cloud_offer.offer.enforcer == Enforcer::Nobody
            && rental.lease.is_some_and(|lease| lease.expiry <= self.now);
        // The user was told what it takes to download them, for as long as the disk was paid for.
        let was_not_paid_for =
            was_parked && rental.lease.is_some_and(|lease| lease.end() <= self.now + RECONNECTION);
        if sale.status != InstanceStatus::Gone && !cannot_stop && !was_not_paid_for && !is_stray {
            let reason = rental.end.as_ref().map_or("", |end| &end.reason);
            self.check_nothing_is_lost(sale, &format!("the host destroys it: it {reason}"));
        }
        let was_for_download = rental.lease.is_some_and(|lease| lease.purpose != Purpose::Work);
        self.tally.count(Sight::DownloadsAfterExpiry, was_for_download.into());
    }

    /// Judges a machine that its watchdog or its provider is about to destroy.
    pub fn check_expiry(&self, index: usize) {
        let sale = &self.provider.sales[index];
        let own = self.disk.rentals.values().filter(|rental| rental.label == sale.order.label);
        if own.into_iter().all(|rental| rental.stage != RentalStage::Releasing) {
            self.check_nothing_is_lost(sale, "it expires");
        }
    }

    fn check_nothing_is_lost(&self, sale: &Sale, how: &str) {
        let machine = &self.machines[&sale.address];
        let is_out_of_reach =
            machine.is_cut_off || machine.healed.is_some_and(|at| self.now < at + RECONNECTION);
        if sale.is_revoked || is_out_of_reach {
            return;
        }
        let is_wanted = |process: &&Process| {
            let receipt = self.user.receipts.get(&process.member.job);
            !process.is_collected
                && !receipt.is_some_and(|receipt| receipt.was_cancelled)
                && !self.record_of(process.member).1.lost
        };
        let mut there = self.processes.iter().filter(|process| process.address == sale.address);
        if let Some(process) = there.find(is_wanted) {
            let (address, member) = (&sale.address, process.member);
            hold!(
                Invariant::NoResultDestroyed,
                false,
                "{address} has those of {member}, and {how}"
            );
        }
    }
}
