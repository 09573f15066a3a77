//! The rules that policies must follow.

use crate::conformance::{ANSWERS, Rule};

pub const KNOWN_IDS: Rule = Rule::new(
    "known-ids",
    "It names only jobs, machines, offers and rentals that it was told of, and that still apply.",
);
pub const WHOLE_GANGS: Rule = Rule::new(
    "whole-gangs",
    "It starts a job with every slot that it requires, and fills only vacant slots, once each.",
);
pub const VACANT_SLOTS: Rule =
    Rule::new("vacant-slots", "It rents and assigns machines only for slots that have none.");
pub const CAPACITY: Rule = Rule::new(
    "capacity",
    "It puts a member only where the CPUs, memory and suitable devices that it needs are free.",
);
pub const ALLOWED_MACHINES: Rule = Rule::new(
    "allowed-machines",
    "It keeps a job to the machines that it names, and other jobs off reserved machines.",
);
pub const BUDGET: Rule = Rule::new("budget", "It rents no more than the budget allows.");
pub const PROGRESS: Rule = Rule::new(
    "progress",
    "Every job that could run does, and ends within a day of simulated time.",
);
pub const RELEASES: Rule =
    Rule::new("releases", "It releases every rental within a day of the last job's end.");
pub const SETTLES: Rule = Rule::new(
    "settles",
    "It becomes idle, and does not react to its own decisions or ask to be woken forever.",
);
pub const REPEATABLE: Rule = Rule::new(
    "repeatable",
    "The same input gives the same answers, whatever its clocks and random numbers say.",
);
pub const RESTART: Rule =
    Rule::new("restart", "A fresh instance that is told the present state follows the same rules.");

/// The rules that a single run without restarts checks, for each kind of policy.
pub const PLACEMENT: &[Rule] =
    &[ANSWERS, KNOWN_IDS, WHOLE_GANGS, CAPACITY, ALLOWED_MACHINES, PROGRESS, SETTLES];
pub const ACQUISITION: &[Rule] =
    &[ANSWERS, KNOWN_IDS, VACANT_SLOTS, CAPACITY, BUDGET, PROGRESS, RELEASES, SETTLES];
