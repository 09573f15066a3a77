use std::{
    sync::mpsc,
    thread,
    time::{Duration, SystemTime},
};

use itertools::Itertools;
use schedhost_core::{
    Fault,
    access::{Access, CloudIo, RateLimit, Request, Scheme},
};
use schedhost_test_support::{
    http::{Server, reply},
    wait::PATIENCE,
};

use crate::{KEY, Rig, fails, request};

fn agreeable() -> Server {
    Server::start(|_| reply(200, &[], "fine"))
}

fn redirecting(status: u16, to: String) -> Server {
    Server::start(move |_| reply(status, &[&format!("Location: {to}")], ""))
}

fn limited(server: &Server, gap: Duration) -> Rig {
    let rate_limits = vec![RateLimit { method: "PUT".into(), path: "/asks".into(), gap }];
    Rig::new(Access { origins: vec![server.origin()], rate_limits, ..Access::default() }, &[])
}

#[test]
fn a_request_arrives_whole_and_any_status_comes_back() {
    let server = Server::start(|_| reply(418, &["X-Pot: Tea"], "short and stout"));
    let rig = Rig::with_key(&[&server], Scheme::Bearer);
    let (headers, body) = (vec![("Accept".into(), "text/plain".into())], b"milk".to_vec());
    let put = Request { headers, body, ..request("PUT", &server, "/cups/1/?hot=1") };
    let response = rig.gateway.send(put, PATIENCE).unwrap();
    assert_eq!((response.status, &*response.body), (418, &b"short and stout"[..]));
    assert!(response.headers.contains(&("x-pot".into(), "Tea".into())));
    rig.send("POST", &server, "/wait").unwrap();

    let [put, post] = &server.heard()[..] else { panic!() };
    assert_eq!((&*put.method, &*put.path, &*put.body), ("PUT", "/cups/1/?hot=1", &b"milk"[..]));
    assert_eq!(put.headers["accept"], "text/plain");
    assert_eq!(post.headers["content-length"], "0");
}

#[test]
fn nothing_goes_to_an_origin_that_is_not_granted() {
    let stranger = agreeable();
    let server = redirecting(307, stranger.origin());
    let rig = Rig::with_key(&[&server], Scheme::Bearer);
    fails(rig.send("GET", &stranger, "/"), Fault::Denied, "not granted");
    let disguise = format!("@{}/", stranger.origin().replace("http://", ""));
    fails(rig.send("GET", &server, &disguise), Fault::Denied, "not granted");
    fails(rig.send("GET", &server, "/"), Fault::Unknown, &stranger.origin());
    assert!(stranger.heard().is_empty());
}

#[test]
fn redirects_among_granted_origins_are_followed_unless_the_request_may_have_been_acted_on() {
    let target = agreeable();
    for (method, status, expected) in [("GET", 302, 200), ("PUT", 308, 200), ("PUT", 302, 302)] {
        let server = redirecting(status, target.origin());
        let rig = Rig::with_key(&[&server, &target], Scheme::Bearer);
        assert_eq!(rig.send(method, &server, "/").unwrap().status, expected);
    }
    assert_eq!(target.heard().iter().map(|heard| &*heard.method).collect_vec(), ["GET", "PUT"]);
    assert_eq!(target.heard()[0].headers["authorization"], format!("Bearer {KEY}"));

    let circle = redirecting(302, "/again".into());
    let rig = Rig::with_key(&[&circle], Scheme::Bearer);
    fails(rig.send("GET", &circle, "/"), Fault::Unknown, "redirects more than");
}

#[test]
fn the_hosts_own_headers_cannot_be_set() {
    let server = agreeable();
    let rig = Rig::with_key(&[&server], Scheme::Header("X-Api-Key".into()));
    let names = ["x-api-KEY", "Authorization", "Host", "Content-Length", "Range", "a b"];
    for (name, value) in names.map(|name| (name, "1")).into_iter().chain([("X", "1\r\nHost: b")]) {
        let headers = vec![(name.into(), value.into())];
        let sent = rig.gateway.send(Request { headers, ..request("GET", &server, "/") }, PATIENCE);
        fails(sent, Fault::Invalid, name);
    }
    fails(rig.send("TRACE", &server, "/"), Fault::Invalid, "TRACE");
    assert!(server.heard().is_empty());
}

#[test]
fn a_request_that_may_have_been_heard_is_unknown_and_is_never_sent_again() {
    let half = b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\nhalf";
    for answer in [&b""[..], half, b"nonsense\r\n\r\n"] {
        let server = Server::start(|_| answer.to_vec());
        let rig = Rig::with_key(&[&server], Scheme::Bearer);
        fails(rig.send("PUT", &server, "/"), Fault::Unknown, "no whole reply");
        assert_eq!(server.heard().len(), 1);
    }
}

#[test]
fn silence_is_given_up_on_and_a_closed_port_is_only_busy() {
    let (release, held) = mpsc::channel::<()>();
    let server = Server::start(move |_| held.recv().map_or(Vec::new(), |()| unreachable!()));
    let (rig, put) = (Rig::with_key(&[&server], Scheme::Bearer), request("PUT", &server, "/"));
    let sent = rig.gateway.send(put.clone(), Duration::from_secs(3));
    drop(release);
    fails(sent, Fault::Unknown, "timed out");
    drop(server);
    fails(rig.gateway.send(put, PATIENCE), Fault::Busy, "cannot connect");
}

#[test]
fn bodies_are_limited_both_ways() {
    let size = (16 << 20) + 1;
    let server = Server::start(move |_| reply(200, &[], &"x".repeat(size)));
    let rig = Rig::with_key(&[&server], Scheme::Bearer);
    let put = Request { body: vec![0; size], ..request("PUT", &server, "/") };
    fails(rig.gateway.send(put, PATIENCE), Fault::Invalid, "16 MiB");
    fails(rig.send("GET", &server, "/").map(drop), Fault::Unknown, "16 MiB");
}

#[test]
fn threads_share_a_rate_limit() {
    let (server, gap) = (agreeable(), Duration::from_millis(300));
    let rig = limited(&server, gap);
    rig.send("PUT", &server, "/asks/0").unwrap();
    thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| rig.send("PUT", &server, "/asks/1").unwrap());
        }
    });
    let heard = server.heard();
    assert!(heard[3].at - heard[0].at >= 3 * gap);
}

#[test]
fn a_turn_that_is_too_far_off_is_busy_and_holds_up_no_other_sort() {
    let server = agreeable();
    let rig = limited(&server, Duration::from_secs(3600));
    rig.send("PUT", &server, "/asks/1").unwrap();
    fails(rig.send("PUT", &server, "/asks/2"), Fault::Busy, "rate limit");
    rig.send("DELETE", &server, "/asks/1").unwrap();
    rig.send("PUT", &server, "/instances/1").unwrap();
    assert_eq!(server.heard().len(), 3);
}

#[test]
fn one_limit_can_cover_every_method() {
    let server = agreeable();
    let limit = RateLimit { method: "*".into(), path: "/".into(), gap: Duration::from_secs(3600) };
    let access =
        Access { origins: vec![server.origin()], rate_limits: vec![limit], ..Access::default() };
    let rig = Rig::new(access, &[]);
    rig.send("GET", &server, "/a").unwrap();
    fails(rig.send("POST", &server, "/b"), Fault::Busy, "rate limit");
}

#[test]
fn retry_after_is_obeyed_for_a_minute_at_most() {
    let pushing_back = |wait: String| {
        let server = Server::start(move |_| reply(429, &[&format!("Retry-After: {wait}")], ""));
        let rig = Rig::with_key(&[&server], Scheme::Bearer);
        assert_eq!(rig.send("GET", &server, "/").unwrap().status, 429);
        (server, rig)
    };
    let (server, rig) = pushing_back("1".into());
    rig.send("GET", &server, "/").unwrap();
    assert!(server.heard()[1].at - server.heard()[0].at >= Duration::from_secs(1));

    let tomorrow = httpdate::fmt_http_date(SystemTime::now() + Duration::from_secs(86400));
    for wait in ["86400".into(), tomorrow] {
        let (server, rig) = pushing_back(wait);
        let sent = rig.gateway.send(request("GET", &server, "/"), Duration::from_secs(5));
        let why = fails(sent, Fault::Busy, "no turn for ");
        let seconds: u32 = why.rsplit(' ').next().unwrap().trim_end_matches('s').parse().unwrap();
        assert!(seconds <= 60 && !why.contains("m ") && !why.contains("23h"), "{why}");
    }
}

#[test]
fn https_goes_through_the_users_proxy_which_sees_no_key() {
    let (proxy, server) = (Server::start(|_| reply(403, &[], "")), agreeable());
    let url = server.origin().replace("http:", "https:");
    let sources = [schedhost_core::access::Source::Env("KEY".into())];
    let access =
        Access { origins: vec![url.clone()], ..crate::access(&[], &sources, Scheme::Bearer) };
    let rig = Rig::new(access, &[("KEY", KEY), ("HTTPS_PROXY", &proxy.origin())]);
    let get = Request { method: "GET".into(), url, ..Request::default() };
    fails(rig.gateway.send(get, PATIENCE), Fault::Busy, "cannot connect");
    let [tunnel] = &proxy.heard()[..] else { panic!() };
    assert!(tunnel.method == "CONNECT" && !tunnel.headers.contains_key("authorization"));
}
