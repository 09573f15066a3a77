//! Replays the lifecycle test's calls with faults injected in place of some replies. None of these
//! calls reaches a provider.

use itertools::Itertools;
use schedhost_core::{CloudCall, CloudReply, Fault, InstanceStatus};

use super::{
    lifecycle::{listed, query},
    recorded_io::InjectedFault,
    recording::{Exchange, RecordedRequest},
    rules::{BAD_KEY, FAILED_LIST, LOST_REPLY, OUTAGE},
    session::{CallRecord, Session},
};
use crate::conformance::Rule;

const FAILURES: [InjectedFault; 3] =
    [InjectedFault::NoReply, InjectedFault::BadGateway, InjectedFault::ServerError];
/// How many of a list's requests take a turn as the first one to fail.
const MAX_PAGES: usize = 6;
const ALL: std::ops::Range<usize> = 0..usize::MAX;

pub fn try_all(session: &mut Session, has_key: bool) {
    // A search and a list need no offer or handle, so they can be tested without a provider.
    let placeholder = |step: &str, call| CallRecord {
        step: step.into(),
        call,
        exchanges: Vec::new(),
        answer: Ok(CloudReply::Done),
    };
    let offers = last_success(session, "offers")
        .unwrap_or(placeholder("offers", CloudCall::Offers(query(0))));
    let list = last_success(session, "list").unwrap_or(placeholder("list", CloudCall::List));
    let [create, poll, destroy] =
        ["create 1", "poll 1", "destroy 1"].map(|it| last_success(session, it));
    let create = create.or_else(|| last_success(session, "create 2"));

    failed_list(session, &list);
    for success in [Some(&offers), poll.as_ref(), destroy.as_ref()].into_iter().flatten() {
        outage(session, success);
    }
    if let Some(success) = &create {
        lost_reply(session, success);
    }
    if !has_key {
        return session.report.skip(BAD_KEY, "it asks for no key");
    }
    for success in [Some(offers), Some(list), create, poll, destroy].iter().flatten() {
        for fault in [InjectedFault::NoKey, InjectedFault::Unauthorized] {
            let Some(record) = session.replay_with_fault(success, (fault, ALL)) else { continue };
            record_result(
                session,
                BAD_KEY,
                &record,
                matches!(record.answer, Err(Fault::Denied(_))),
            );
        }
    }
}

/// Returns the last successful call of a step.
fn last_success(session: &Session, step: &str) -> Option<CallRecord> {
    session.history.iter().rfind(|record| record.step == step && record.answer.is_ok()).cloned()
}

fn record_result(session: &mut Session, rule: Rule, record: &CallRecord, passed: bool) {
    if passed {
        session.report.pass(rule);
    } else {
        session.fail(rule, record, format!("it answered {}", record.describe_answer()));
    }
}

fn failed_list(session: &mut Session, success: &CallRecord) {
    let whole = success.answer.as_ref().map_or(0, |reply| listed(reply).count());
    let firsts = 0..success.exchanges.len().clamp(1, MAX_PAGES);
    for (first, fault) in
        firsts.cartesian_product(FAILURES.into_iter().chain([InjectedFault::CaptivePortal]))
    {
        let Some(record) = session.replay_with_fault(success, (fault, first..usize::MAX)) else {
            continue;
        };
        let passed = match &record.answer {
            Ok(reply @ CloudReply::Listing(listing)) => {
                !listing.gaps.is_empty() || listed(reply).count() >= whole.max(1)
            }
            _ => true,
        };
        record_result(session, FAILED_LIST, &record, passed);
    }
}

fn outage(session: &mut Session, success: &CallRecord) {
    for fault in FAILURES {
        let Some(record) = session.replay_with_fault(success, (fault, ALL)) else { continue };
        let passed = match &record.answer {
            Ok(CloudReply::Offers(offers)) => !offers.is_empty(),
            Ok(CloudReply::Instance(instance)) => instance.status != InstanceStatus::Gone,
            Ok(_) => false,
            Err(_) => true,
        };
        record_result(session, OUTAGE, &record, passed);
    }
}

fn lost_reply(session: &mut Session, success: &CallRecord) {
    let Some(at) = ordering_request(success) else {
        return session.report.skip(LOST_REPLY, "no request could be identified as the order");
    };
    let order = &success.exchanges[at].ask;
    let times = |record: &CallRecord| record.exchanges.iter().filter(|it| it.ask == *order).count();
    // A program that exits has replied.
    let faults = if order.resource().is_some() { &FAILURES[..] } else { &[InjectedFault::NoReply] };
    for &fault in faults {
        let Some(record) = session.replay_with_fault(success, (fault, at..at + 1)) else {
            continue;
        };
        if times(&record) > times(success) {
            session.fail(LOST_REPLY, &record, format!("it sent {order} again"));
        } else {
            // It may have looked for the machine, and found it.
            record_result(
                session,
                LOST_REPLY,
                &record,
                matches!(record.answer, Ok(_) | Err(Fault::Unknown(_))),
            );
        }
    }
}

/// Returns the index of the request that created the machine. Among the requests that may change
/// something, that is the first whose reply names the machine, or else the first command that is
/// given the machine's label, or else the last HTTP request.
fn ordering_request(success: &CallRecord) -> Option<usize> {
    let made = success.instance()?;
    let changes = || success.exchanges.iter().enumerate().filter(|(_, it)| !it.ask.is_read_only());
    let has_label = |Exchange { ask, reply }: &Exchange| match ask {
        RecordedRequest::Http(_) => reply.mentions(&made.label),
        RecordedRequest::Run { values, .. } => values.values().contains(&made.label),
    };
    let found = (changes().find(|(_, it)| it.reply.mentions(&made.id) && has_label(it)))
        .or_else(|| changes().find(|(_, it)| it.reply.mentions(&made.id)))
        .or_else(|| changes().find(|(_, it)| has_label(it)))
        .or_else(|| changes().rfind(|(_, it)| it.ask.resource().is_some()));
    found.map(|(at, _)| at)
}
