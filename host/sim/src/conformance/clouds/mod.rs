//! Tests cloud adapters. The [`lifecycle`] test takes two machines from offer to destruction, at a
//! provider or on a recording of one. [`faults`] then replays those calls with injected faults,
//! which costs nothing.

mod anonymize;
mod faults;
mod lifecycle;
mod provider;
mod recorded_io;
mod recording;
mod rules;
mod scrub;
mod session;
mod test_rental;

use schedhost_sandbox::{Cloud, Error, Problem};

use self::{lifecycle::LifecycleTest, rules::RULES, session::Session};
pub use self::{
    lifecycle::MAX_ORDERS,
    provider::{Live, Provider},
    recording::Recording,
    test_rental::{StepError, TestRental},
};
use super::{ANSWERS, Failure, Report, Subject, report::Violation};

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
