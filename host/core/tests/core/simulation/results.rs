//! Checks that no rented machine is destroyed with results that the host could have downloaded.

use std::time::Duration;

use schedhost_core::{Enforcer, InstanceStatus, Purpose, Rental, RentalStage};

use super::{
    invariants::{Invariant, assert_invariant},
    machines::Process,
    provider::Vm,
    world::{Counter, World},
};

/// How long the host may take to notice that the network to a machine has come back.
const RECONNECTION: Duration = Duration::from_mins(1);

impl World {
    /// Checks a rental's record just before it is stored, if the record releases the machine.
    pub fn check_destruction(&mut self, rental: &Rental) {
        self.counters.add(Counter::ParkedMachines, rental.awaits_restart_money().into());
        let before = self.disk.rentals.get(&rental.id);
        let is_kept =
            |rental: &Rental| !matches!(rental.stage, RentalStage::Releasing | RentalStage::Ended);
        let Some(before) = before.filter(|before| is_kept(before) && !is_kept(rental)) else {
            return;
        };
        let was_parked = before.awaits_restart_money();
        let Some(index) =
            rental.instance.as_ref().and_then(|instance| self.machines[&instance.id].vm_index)
        else {
            return;
        };
        let vm = &self.provider.vms[index];
        let is_stray = vm.is_stray;
        // A machine that cannot stop must be destroyed, or it would bill without end.
        let cannot_stop = rental.cloud_offer.offer.enforcer == Enforcer::Nobody
            && rental.lease.is_some_and(|lease| lease.expiry <= self.now);
        // The user was told what downloading the results would cost, for as long as the disk was
        // paid for.
        let was_not_paid_for =
            was_parked && rental.lease.is_some_and(|lease| lease.end() <= self.now + RECONNECTION);
        if vm.status != InstanceStatus::Gone && !cannot_stop && !was_not_paid_for && !is_stray {
            let reason = rental.end.as_ref().map_or("", |end| &end.reason);
            self.check_nothing_is_lost(vm, &format!("the host destroys it: it {reason}"));
        }
        let was_for_download = rental.lease.is_some_and(|lease| lease.purpose != Purpose::Work);
        self.counters.add(Counter::DownloadsAfterExpiry, was_for_download.into());
    }

    /// Checks a machine that its watchdog or its provider is about to destroy.
    pub fn check_expiry(&self, index: usize) {
        let vm = &self.provider.vms[index];
        let mut own = self.disk.rentals.values().filter(|rental| rental.label == vm.order.label);
        if own.all(|rental| rental.stage != RentalStage::Releasing) {
            self.check_nothing_is_lost(vm, "it expires");
        }
    }

    fn check_nothing_is_lost(&self, vm: &Vm, how: &str) {
        let machine = &self.machines[&vm.address];
        let is_out_of_reach =
            machine.is_cut_off || machine.healed_at.is_some_and(|at| self.now < at + RECONNECTION);
        if vm.is_revoked || is_out_of_reach {
            return;
        }
        let is_wanted = |process: &&Process| {
            let receipt = self.user.receipts.get(&process.member.job);
            !process.is_collected
                && !receipt.is_some_and(|receipt| receipt.was_cancelled)
                && !self.record_of(process.member).1.lost
        };
        let mut on_machine = self.processes.iter().filter(|process| process.address == vm.address);
        if let Some(process) = on_machine.find(is_wanted) {
            let address = &vm.address;
            let member = process.member;
            assert_invariant!(
                Invariant::NoResultDestroyed,
                false,
                "{address} has those of {member}, and {how}"
            );
        }
    }
}
