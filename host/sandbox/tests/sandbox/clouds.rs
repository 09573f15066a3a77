//! The limits around a cloud adapter, and the checks on its answers.

use std::{
    sync::{Arc, LazyLock},
    thread,
    time::Duration,
};

use schedhost_core::{
    CloudCall, CloudReply, Fault, Query,
    access::{CloudIo, Output, Pairs, Request, Response},
};
use schedhost_sandbox::{Breakdown, CallParams, Cloud, Limits, Plugin, Problem, Sandbox};
use serde_json::json;

use crate::table;

const OWN_TIME: Duration = Duration::from_secs(1);

static NOSY: LazyLock<Plugin> = LazyLock::new(|| {
    let sandbox = Sandbox::new(None, Limits { call_time: OWN_TIME, ..Limits::default() }).unwrap();
    sandbox.load("nosy", include_bytes!("../../../../plugins/fixtures/nosy.wasm")).unwrap()
});

/// A provider that takes this long over each request.
struct Slow(Duration);

impl CloudIo for Slow {
    fn send(&self, _: Request, patience: Duration) -> Result<Response, Fault> {
        thread::sleep(self.0.min(patience));
        Ok(Response::default())
    }

    fn account(&self) -> Result<Pairs, Fault> {
        unreachable!()
    }

    fn run(&self, _: &str, _: Pairs, _: Duration) -> Result<Output, Fault> {
        unreachable!()
    }
}

type Answer = Result<Result<CloudReply, Fault>, Breakdown>;

fn nosy() -> Cloud {
    Cloud::start(&NOSY, &table(json!({ "endpoint": "" }))).unwrap()
}

fn ask(cloud: Cloud, delay: Duration, call: &CloudCall) -> Answer {
    cloud.call(Arc::new(Slow(delay)), call, &CallParams::default())
}

fn poll(steps: &str) -> CloudCall {
    CloudCall::Poll { handle: steps.into() }
}

fn answer(call: &CloudCall) -> Answer {
    ask(nosy(), Duration::ZERO, call)
}

#[test]
fn waiting_does_not_use_up_an_adapters_own_time_but_a_whole_call_is_limited() {
    assert!(matches!(ask(nosy(), OWN_TIME, &poll("send send")), Ok(Ok(_))));
    let spun = ask(nosy(), OWN_TIME, &poll("send spin")).unwrap_err();
    assert!(matches!(spun.error.problem, Problem::Timeout(OWN_TIME)), "{spun}");

    let limit = Duration::from_millis(1500);
    let fault = ask(nosy().within(limit), Duration::MAX, &poll("flood"));
    let fault = fault.unwrap_or_else(|breakdown| Err(breakdown.into())).unwrap_err();
    assert!(matches!(&fault, Fault::Unknown(why) if why.contains("1.5s")), "{fault:?}");
}

#[test]
fn a_crash_is_busy_until_something_has_been_sent() {
    let fault = |steps| Fault::from(answer(&poll(steps)).unwrap_err());
    assert!(matches!(fault("fly"), Fault::Busy(why) if why.starts_with("plugin nosy crashed")));
    assert!(matches!(fault("send fly"), Fault::Unknown(why) if why.contains("how to fly")));
}

#[test]
fn requests_are_counted() {
    let fault = answer(&poll("flood")).unwrap();
    assert!(matches!(&fault, Err(Fault::Unknown(why)) if why.contains("over 500")), "{fault:?}");
}

#[test]
fn a_bad_detail_is_left_out_and_the_machine_is_kept() {
    let Ok(Ok(CloudReply::Instance(machine))) = answer(&poll("mislead")) else { panic!() };
    assert!(matches!(&machine.routes[..], [route] if route.host == "fit.example"));
    assert_eq!((machine.address, machine.price), (None, None));

    let offers = answer(&CloudCall::Offers(Query::default()));
    let Ok(Ok(CloudReply::Offers(offers))) = offers else { panic!() };
    assert!(matches!(&offers[..], [offer] if offer.id == "fair [2J"));
}

#[test]
fn a_bloated_handle_is_nonsense_and_leaves_a_gap_in_a_listing() {
    assert!(matches!(answer(&poll("bloat")).unwrap_err().error.problem, Problem::Nonsense(_)));
    let Ok(Ok(CloudReply::Listing(listing))) = answer(&CloudCall::List) else { panic!() };
    assert!(matches!(&listing.instances[..], [ours] if ours.label == "schedhost-1"));
    assert!(matches!(&listing.gaps[..], [gap] if gap.contains("schedhost-bloated")));
}
