//! The rules that a launcher must follow. One for an external scheduler shares some of them.

use crate::conformance::{ANSWERS, Rule};

pub const ACCEPTS: Rule =
    Rule::new("accepts", "It may refuse a job, with a message, but does not refuse them all.");
pub const USABLE_PLAN: Rule = Rule::new(
    "usable-plan",
    "Each process has a command, a rank of its own, and a slot that is being launched.",
);
pub const COVERS: Rule =
    Rule::new("covers", "Every member has a process, or is entered by another member's process.");
pub const RANKS: Rule = Rule::new(
    "ranks",
    "Its processes agree on the size of the world, and hold each rank below it once.",
);
pub const PORTS: Rule = Rule::new(
    "ports",
    "Its processes agree on where they meet: a member's address, and a port that is free there.",
);
pub const ARGUMENTS: Rule = Rule::new(
    "arguments",
    "The user's arguments reach every member's program intact, through any shell on the way.",
);
pub const VARIABLES: Rule = Rule::new(
    "variables",
    "The user's variables reach every process intact, and override its own.",
);
pub const RULES: [Rule; 8] =
    [ANSWERS, ACCEPTS, USABLE_PLAN, COVERS, RANKS, PORTS, ARGUMENTS, VARIABLES];
