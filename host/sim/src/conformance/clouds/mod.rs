//! Cloud adapters. A [`tour`] takes two machines from offer to destruction, at a provider or on a
//! recording of one. [`faults`] then plays its calls again with replies spoilt, which costs nothing.

mod anonymize;
mod faults;
mod line;
mod recording;
mod scrub;
mod session;
mod test_rental;
mod tour;

use std::{
    sync::{Arc, atomic::AtomicBool},
    time::Duration,
};

use schedhost_core::{Timestamp, access::CloudIo};
use schedhost_sandbox::{Cloud, Error, Problem};

pub use self::{
    recording::Recording,
    test_rental::{StepError, TestRental},
    tour::MOST_ORDERS,
};
use self::{session::Session, tour::Tour};
use super::{ANSWERS, Failure, Report, Rule, Subject, report::Breach};

const OFFERS: Rule = Rule::new(
    "offers",
    "It has offers, each with an id of its own, its CPUs, and the model and memory of any GPU.",
);
const CREATE: Rule =
    Rule::new("create", "An order gives a machine with the order's label, and an id of its own.");
const POLL: Rule = Rule::new(
    "poll",
    "A machine comes to run, with a way in, and keeps its id and label under any of its handles.",
);
const LIST: Rule = Rule::new("list", "The list has the machines that were made, once each.");
const PAGING: Rule = Rule::new("paging", "The list has the machines of every page.");
const DESTROY: Rule =
    Rule::new("destroy", "A machine that is destroyed comes to be `gone`, and leaves the list.");
const DESTROY_TWICE: Rule =
    Rule::new("destroy-twice", "Destroying a machine that is gone is a success.");
const FAILED_LIST: Rule = Rule::new(
    "failed-list",
    "A list that fails is an error or has a gap, and is never just short.",
);
const OUTAGE: Rule = Rule::new(
    "outage",
    "While the provider fails, no machine is `gone`, no destroy is done, and no search is empty.",
);
const BAD_KEY: Rule = Rule::new("bad-key", "A missing or refused key is `denied`.");
const LOST_REPLY: Rule =
    Rule::new("lost-reply", "An order whose reply is lost is `unknown`, and is not sent again.");
const RULES: [Rule; 12] = [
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

/// Who answers the adapter.
pub enum Provider {
    Live(Live),
    Recorded(Box<Recording>),
    /// Only what needs no good reply can be tried.
    Nobody,
}

/// A provider, or a stand-in for one, at which machines are really made.
pub struct Live {
    pub cloud_io: Arc<dyn CloudIo>,
    /// The same with a key that is no good.
    pub stranger: Option<Arc<dyn CloudIo>>,
    /// Lower-case letters and digits that no other run has, for its labels.
    pub tag: String,
    pub now: Timestamp,
    /// Makes an order's watchdog of its expiry, and of how long it may be left alone.
    pub watchdog: fn(Option<Timestamp>, Duration) -> String,
    /// How long a machine may take to come, to be listed, or to go.
    pub patience: Duration,
    /// Ends the tour early. What it has made is still destroyed.
    pub interrupted: Arc<AtomicBool>,
}

/// Also gives a recording, if a live tour came to its end. An error means that the subject does
/// not take its settings.
pub fn test(subject: &Subject, provider: Provider) -> Result<(Report, Option<Recording>), Error> {
    let mut report = Report::new(&RULES);
    let terms = Cloud::start(&subject.plugin, &subject.settings).and_then(|mut it| it.terms());
    let has_key = match terms {
        Ok(terms) => terms.access.credential.is_some(),
        Err(error) if matches!(error.problem, Problem::Settings(_)) => return Err(error),
        Err(error) => {
            let (what, case) = (Breach::from(&error.problem).what, vec!["get-terms".into()]);
            report.fail(ANSWERS, || Failure { what, case });
            report.skip_untried("it gave no terms");
            return Ok((report, None));
        }
    };

    let is_alone = matches!(provider, Provider::Nobody);
    let mut tour = Tour::new(Session::new(subject, provider, report));
    let cut_short = if is_alone {
        Some("it needs a provider: give --endpoint or --recording".into())
    } else if tour.session.recording.rental.is_some() {
        tour = TestRental::replay(tour);
        Some("the recorded `doctor --rent` did not try this".into())
    } else {
        tour.take()
    };
    let mut session = tour.session;
    faults::try_all(&mut session, has_key);
    let (mut report, recording) = session.end();
    report.skip_untried(cut_short.as_deref().unwrap_or("it made no request that could fail"));
    Ok((report, recording.filter(|_| cut_short.is_none())))
}
