//! Tests of grants. A grant only compares text, so nothing here is looked up, sent or run.

use std::time::Duration;

use schedhost_core::access::{Access, Command, Credential, RateLimit, Scheme, Source};
use schedhost_provision::{Consent, Grant, GrantError};

fn access_request(origins: &[&str], program: Option<&str>) -> Access {
    let command = |program: &str| Command { argv: vec![program.into()], ..Command::default() };
    Access {
        origins: origins.iter().map(|&origin| origin.into()).collect(),
        commands: program.map(command).into_iter().collect(),
        ..Access::default()
    }
}

fn refusal(access: &Access, is_builtin: bool, allow: &[&str]) -> Option<GrantError> {
    let allow: Vec<_> = allow.iter().map(|&entry| entry.into()).collect();
    Grant::new(access.clone(), Consent { is_builtin, allow: &allow, credential: None }).err()
}

#[test]
fn a_third_party_adapter_needs_each_origin_and_program_allowed() {
    let access = access_request(&["https://a.example/v1/", "https://b.example:8443"], Some("tool"));
    assert_eq!(refusal(&access, true, &[]), None);
    let why = refusal(&access, false, &["https://A.example:443/"]).unwrap().to_string();
    let allow = ["https://A.example:443/", "https://b.example:8443", "exec:tool"];
    assert!(why.ends_with(&format!("allow = {allow:?}")), "{why}");
    assert_eq!(refusal(&access, false, &allow), None);
}

#[test]
fn plain_http_needs_consent_even_for_a_builtin_unless_it_is_loopback() {
    let loopback =
        access_request(&["http://127.0.0.1:1", "http://[::1]:1", "http://localhost:1"], None);
    assert_eq!(refusal(&loopback, true, &[]), None);
    let plain = access_request(&["http://a.example"], None);
    assert!(matches!(
        refusal(&plain, true, &["https://a.example"]),
        Some(GrantError::NotAllowed { .. })
    ));
    assert_eq!(refusal(&plain, true, &["http://a.example"]), None);
}

#[test]
fn a_third_party_adapter_cannot_choose_its_own_credential() {
    let sources = vec![Source::File("~/.ssh/id_ed25519".into())];
    let credential = Some(Credential { sources, scheme: Scheme::Basic });
    let access = Access { credential, ..Access::default() };
    assert!(matches!(refusal(&access, false, &[]), Some(GrantError::NoCredential(..))));
}

#[test]
fn an_allow_entry_that_would_not_mean_what_it_says_is_refused() {
    for entry in ["a.example", "https://a.example/only/here", "exec:", "*"] {
        let expected = GrantError::BadAllow(entry.into());
        assert_eq!(refusal(&Access::default(), false, &[entry]), Some(expected));
    }
}

#[test]
fn some_things_cannot_be_granted_at_all() {
    let mut preloading = access_request(&[], Some("tool"));
    preloading.commands[0].env.push(("LD_PRELOAD".into(), "{files}/x".into()));
    let forever = RateLimit { method: "GET".into(), path: "/".into(), gap: Duration::MAX };
    for access in [
        access_request(&["file:///etc"], None),
        access_request(&[], Some("{program}")),
        preloading,
        Access { commands: vec![Command::default()], ..Access::default() },
        Access { files: vec![("../escape".into(), String::new())], ..Access::default() },
        Access { rate_limits: vec![forever], ..Access::default() },
    ] {
        assert!(matches!(refusal(&access, true, &[]), Some(GrantError::Invalid(_))), "{access}");
    }
}

#[test]
fn each_requested_access_is_shown_on_one_line_whatever_its_text() {
    let mut access = access_request(&["https://a.example"], Some("tool"));
    access.commands[0].argv.push("two\nlines\u{1b}[2J".into());
    assert_eq!(
        access.to_string(),
        "connect to https://a.example\nrun tool \"two\\nlines\\u{1b}[2J\""
    );
    assert_eq!(Access::default().to_string(), "nothing");
}
