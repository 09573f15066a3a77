//! The rules that a cloud adapter must follow.

use crate::conformance::{ANSWERS, Rule};

pub const OFFERS: Rule = Rule::new(
    "offers",
    "It has offers, each with an id of its own, its CPUs, and the model and memory of any GPU.",
);
pub const CREATE: Rule =
    Rule::new("create", "An order gives a machine with the order's label, and an id of its own.");
pub const POLL: Rule = Rule::new(
    "poll",
    "A machine reaches `running`, with an SSH route, and keeps its id and label under any of its \
     handles.",
);
pub const LIST: Rule = Rule::new("list", "The list has the machines that were made, once each.");
pub const PAGING: Rule = Rule::new("paging", "The list has the machines of every page.");
pub const DESTROY: Rule =
    Rule::new("destroy", "A machine that is destroyed becomes `gone`, and leaves the list.");
pub const DESTROY_TWICE: Rule =
    Rule::new("destroy-twice", "Destroying a machine that is gone is a success.");
pub const FAILED_LIST: Rule = Rule::new(
    "failed-list",
    "A list that fails is an error or has a gap, and never silently omits machines.",
);
pub const OUTAGE: Rule = Rule::new(
    "outage",
    "While the provider fails, no machine is `gone`, no destroy is done, and no search is empty.",
);
pub const BAD_KEY: Rule = Rule::new("bad-key", "A missing or refused key is `denied`.");
pub const LOST_REPLY: Rule =
    Rule::new("lost-reply", "An order whose reply is lost is `unknown`, and is not sent again.");
pub const RULES: [Rule; 12] = [
    ANSWERS,
    OFFERS,
    CREATE,
    POLL,
    LIST,
    PAGING,
    DESTROY,
    DESTROY_TWICE,
    FAILED_LIST,
    OUTAGE,
    BAD_KEY,
    LOST_REPLY,
];
