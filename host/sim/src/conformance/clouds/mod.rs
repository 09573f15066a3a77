//! Tests cloud adapters. The [`lifecycle`] test takes two machines from offer to destruction, at a
//! provider or on a recording of one. [`faults`] then replays those calls with injected faults,
//! which costs nothing.

mod anonymize;
mod faults;
mod lifecycle;
mod recorded_io;
mod recording;
mod scrub;
mod session;
mod test_rental;

use std::{
    sync::{Arc, atomic::AtomicBool},
    time::Duration,
};

use schedhost_core::{Timestamp, access::CloudIo};
use schedhost_sandbox::{Cloud, Error, Problem};

use self::{lifecycle::LifecycleTest, session::Session};
pub use self::{
    lifecycle::MAX_ORDERS,
    recording::Recording,
    test_rental::{StepError, TestRental},
};
use super::{ANSWERS, Failure, Report, Rule, Subject, report::Violation};

const OFFERS: Rule = Rule::new(
    "offers",
    "It has offers, each with an id of its own, its CPUs, and the model and memory of any GPU.",
);
const CREATE: Rule =
    Rule::new("create", "An order gives a machine with the order's label, and an id of its own.");
const POLL: Rule = Rule::new(
    "poll",
    "A machine reaches `running`, with an SSH route, and keeps its id and label under any of its \
     handles.",
);
const LIST: Rule = Rule::new("list", "The list has the machines that were made, once each.");
const PAGING: Rule = Rule::new("paging", "The list has the machines of every page.");
const DESTROY: Rule =
    Rule::new("destroy", "A machine that is destroyed becomes `gone`, and leaves the list.");
const DESTROY_TWICE: Rule =
    Rule::new("destroy-twice", "Destroying a machine that is gone is a success.");
const FAILED_LIST: Rule = Rule::new(
    "failed-list",
    "A list that fails is an error or has a gap, and never silently omits machines.",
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

/// The source of the replies to the adapter's requests.
pub enum Provider {
    Live(Live),
    Recorded(Box<Recording>),
    /// There is no provider, so only the rules that need no successful reply can be tested.
    Nobody,
}

/// A provider, or a stand-in for one, at which machines are really made.
pub struct Live {
    pub cloud_io: Arc<dyn CloudIo>,
    /// The same cloud I/O, but with an invalid key.
    pub wrong_key_io: Option<Arc<dyn CloudIo>>,
    /// A tag for this run's labels, made of lower-case letters and digits, that no other run has.
    pub tag: String,
    pub now: Timestamp,
    /// Builds an order's watchdog script from its expiry and how long it may be left unattended.
    pub watchdog: fn(Option<Timestamp>, Duration) -> String,
    /// How long a machine may take to start, to be listed, or to disappear.
    pub timeout: Duration,
    /// Setting this flag ends the test early. The machines that it created are still destroyed.
    pub interrupted: Arc<AtomicBool>,
}

/// Tests a cloud adapter. Returns the report and, if a live lifecycle test ran to its end, a
/// recording. An error means that the adapter rejects its settings.
pub fn test(subject: &Subject, provider: Provider) -> Result<(Report, Option<Recording>), Error> {
    let mut report = Report::new(&RULES);
    let terms = Cloud::start(&subject.plugin, &subject.settings).and_then(|mut it| it.terms());
    let has_key = match terms {
        Ok(terms) => terms.access.credential.is_some(),
        Err(error) if matches!(error.problem, Problem::Settings(_)) => return Err(error),
        Err(error) => {
            let what = Violation::from(&error.problem).what;
            let case = vec!["get-terms".into()];
            report.fail(ANSWERS, || Failure { what, case });
            report.skip_untried("it returned no terms");
            return Ok((report, None));
        }
    };

    let has_no_provider = matches!(provider, Provider::Nobody);
    let mut lifecycle = LifecycleTest::new(Session::new(subject, provider, report));
    let abort_reason = if has_no_provider {
        Some("it needs a provider: give --endpoint or --recording".into())
    } else if lifecycle.session.recording.rental.is_some() {
        lifecycle = TestRental::replay(lifecycle);
        Some("the recorded `doctor --rent` did not try this".into())
    } else {
        lifecycle.run()
    };
    let mut session = lifecycle.session;
    faults::try_all(&mut session, has_key);
    let (mut report, recording) = session.end();
    report.skip_untried(abort_reason.as_deref().unwrap_or("it made no request that could fail"));
    Ok((report, recording.filter(|_| abort_reason.is_none())))
}
