//! Tests of Google's credential files and tokens, against mock servers.

use std::{collections::BTreeMap, fs, process::Command, thread};

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use schedhost_core::{
    Fault,
    access::{CloudIo, Scheme, Source},
};
use schedhost_test_support::{
    http::{ReceivedRequest, Server, reply},
    require,
};
use serde_json::{Value, json};
use url::form_urlencoded;

use crate::{Fixture, access, assert_fault};

const SCOPE: &str = "https://www.googleapis.com/auth/compute";

/// Starts a server that issues `token-1`, `token-2` and so on.
fn issuer(expires_in: u32) -> Server {
    let mut count = 0;
    Server::start(move |_| {
        count += 1;
        let token = json!({ "access_token": format!("token-{count}"), "expires_in": expires_in });
        reply(200, &[], &token.to_string())
    })
}

fn echo_server() -> Server {
    Server::start(|received| reply(200, &[], &received.headers["authorization"]))
}

fn fixture(api: &Server, file: &Value) -> Fixture {
    fixture_with(api, file, &[])
}

fn fixture_with(api: &Server, file: &Value, variables: &[(&str, &str)]) -> Fixture {
    let sources = [Source::File("~/google.json".into())];
    let fixture =
        Fixture::new(access(&[api], &sources, Scheme::GoogleOauth(SCOPE.into())), variables);
    fixture.write("google.json", file.to_string());
    fixture
}

fn user(issuer: &Server) -> Value {
    json!({
        "type": "authorized_user",
        "client_id": "client",
        "client_secret": "client-secret",
        "refresh_token": "1//refresh-token",
        "quota_project_id": "payer",
        "token_uri": issuer.origin() + "/token",
    })
}

fn form(received: &ReceivedRequest) -> BTreeMap<String, String> {
    assert_eq!(received.headers["content-type"], "application/x-www-form-urlencoded");
    form_urlencoded::parse(&received.body).into_owned().collect()
}

#[test]
fn a_service_account_signs_an_assertion_that_openssl_accepts() {
    require!("Google's service accounts", "openssl");
    let folder = tempfile::tempdir().unwrap();
    let openssl = |line: &str| {
        let output = Command::new("openssl").args(line.split(' ')).current_dir(&folder).output();
        assert!(output.unwrap().status.success(), "{line}");
    };
    openssl("genpkey -algorithm RSA -out key.pem");
    let issuer = issuer(3599);
    let api = echo_server();
    let file = json!({
        "type": "service_account",
        "project_id": "lab",
        "client_email": "robot@lab.example",
        "private_key": fs::read_to_string(folder.path().join("key.pem")).unwrap(),
        "token_uri": issuer.origin(),
    });
    let fixture = fixture(&api, &file);
    assert_eq!(fixture.gateway.account(), Ok(vec![("project".into(), "lab".into())]));
    assert_eq!(fixture.send("GET", &api, "/").unwrap().body, b"Bearer [hidden]");
    assert_eq!(api.received()[0].headers["authorization"], "Bearer token-1");
    assert!(!api.received()[0].headers.contains_key("x-goog-user-project"));

    let form = form(&issuer.received()[0]);
    assert_eq!(form["grant_type"], "urn:ietf:params:oauth:grant-type:jwt-bearer");
    let (signed, signature) = form["assertion"].rsplit_once('.').unwrap();
    let decode = |part| BASE64_URL_SAFE_NO_PAD.decode(part).unwrap();
    fs::write(folder.path().join("signed"), signed).unwrap();
    fs::write(folder.path().join("signature"), decode(signature)).unwrap();
    openssl("dgst -sha256 -prverify key.pem -signature signature signed");
    let claims: Value = serde_json::from_slice(&decode(signed.split_once('.').unwrap().1)).unwrap();
    let expected = ["robot@lab.example", SCOPE, "https://oauth2.googleapis.com/token"];
    assert_eq!(["iss", "scope", "aud"].map(|name| claims[name].as_str().unwrap()), expected);
}

#[test]
fn a_users_token_serves_all_threads_until_it_nearly_expires() {
    for (expires_in, renewals) in [(3599, 1), (60, 4)] {
        let issuer = issuer(expires_in);
        let api = echo_server();
        let fixture = fixture(&api, &user(&issuer));
        thread::scope(|scope| {
            for _ in 0..4 {
                scope.spawn(|| fixture.send("GET", &api, "/").unwrap());
            }
        });
        assert_eq!(issuer.received().len(), renewals);
        assert_eq!(api.received()[0].headers["x-goog-user-project"], "payer");
        let form = form(&issuer.received()[0]);
        let fields = ["grant_type", "client_id", "client_secret", "refresh_token"];
        let expected = ["refresh_token", "client", "client-secret", "1//refresh-token"];
        assert_eq!(fields.map(|name| &*form[name]), expected);
    }
}

#[test]
fn a_rejected_token_is_renewed_once() {
    for (accepted, status) in [("Bearer token-2", 200), ("none", 401)] {
        let api = Server::start(move |received| {
            reply(if received.headers["authorization"] == accepted { 200 } else { 401 }, &[], "")
        });
        let issuer = issuer(3599);
        assert_eq!(fixture(&api, &user(&issuer)).send("POST", &api, "/").unwrap().status, status);
        assert_eq!((api.received().len(), issuer.received().len()), (2, 2));
    }
}

#[test]
fn without_a_token_the_request_is_not_sent() {
    let api = echo_server();
    let attempt = |answer: Vec<u8>| {
        let issuer = Server::start(move |_| answer.clone());
        fixture(&api, &user(&issuer)).send("POST", &api, "/")
    };
    let revoked = r#"{"error":"invalid_grant","error_description":"1//refresh-token is over"}"#;
    let why =
        assert_fault(attempt(reply(400, &[], revoked)), Fault::Denied, "application-default login");
    assert!(why.contains("invalid_grant: [hidden] is over"), "{why}");
    let session = r#"{"error":"invalid_grant","error_subtype":"invalid_rapt"}"#;
    assert_fault(attempt(reply(400, &[], session)), Fault::Denied, "ended your login session");
    assert_fault(attempt(reply(503, &[], "")), Fault::Busy, "503");
    assert_fault(attempt(reply(200, &[], "<html>")), Fault::Busy, "no token");
    assert_fault(attempt(Vec::new()), Fault::Busy, "no complete reply");
    assert!(api.received().is_empty());
}

#[test]
fn an_unusable_file_is_refused_for_its_own_reason() {
    let issuer = issuer(3599);
    let api = echo_server();
    for (changes, words) in [
        (json!({ "type": "external_account" }), "\"external_account\""),
        (json!({ "type": "impersonated_service_account" }), "needs source_credentials"),
        (json!({ "refresh_token": null }), "has no refresh_token"),
        (json!({ "token_uri": issuer.origin().replace("http", "ftp") }), "not https"),
        (json!({ "type": "service_account", "client_email": "a", "private_key": "b" }), "damaged"),
    ] {
        let mut file = user(&issuer);
        file.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        assert_fault(fixture(&api, &file).send("GET", &api, "/"), Fault::Denied, words);
    }
    let fixture = fixture(&api, &Value::Null);
    fixture.write("google.json", "{\n\"refresh_token\": ");
    assert_fault(fixture.gateway.account(), Fault::Denied, "google.json is not JSON, at line 2");
    assert!(issuer.received().is_empty() && api.received().is_empty());
}

#[test]
fn the_project_is_found_where_googles_libraries_look_and_else_is_the_quota_project() {
    let issuer = issuer(3599);
    let api = echo_server();
    let project = |fixture: &Fixture| fixture.gateway.account().unwrap().remove(0).1;
    let with_gcloud = |file: &Value, variables: &[(&str, &str)]| {
        let fixture = fixture_with(&api, file, variables);
        let work = "[billing]\r\nproject = wrong\r\n[core]\r\naccount = a\r\nproject = work\r\n";
        fixture.write(".config/gcloud/active_config", "work\n");
        fixture.write(".config/gcloud/configurations/config_work", work);
        fixture
            .write(".config/gcloud/configurations/config_bare", "[core]\n[run]\nproject = wrong");
        fixture.write("other/configurations/config_default", "[core]\nproject=example.org:lab");
        fixture
    };
    for (variables, expected) in [
        (&[][..], "work"),
        (&[("CLOUDSDK_ACTIVE_CONFIG_NAME", "bare")], "payer"),
        (&[("CLOUDSDK_CONFIG", "other")], "example.org:lab"),
        (&[("CLOUDSDK_CORE_PROJECT", "core")], "core"),
        (&[("CLOUDSDK_CORE_PROJECT", "core"), ("GOOGLE_CLOUD_PROJECT", "named")], "named"),
    ] {
        assert_eq!(project(&with_gcloud(&user(&issuer), variables)), expected);
    }

    let mut file = user(&issuer);
    file["project_id"] = json!("own");
    assert_eq!(project(&with_gcloud(&file, &[])), "own");
    assert_eq!(project(&with_gcloud(&file, &[("GCLOUD_PROJECT", "named")])), "named");

    let running = with_gcloud(&user(&issuer), &[]);
    assert_eq!(project(&running), "work");
    running.write(".config/gcloud/configurations/config_work", "[core]\nproject = changed");
    assert_eq!(project(&running), "work");
}

fn impersonating(issuer: &Server, iam: &Server) -> Value {
    json!({
        "type": "impersonated_service_account",
        "service_account_impersonation_url": iam.origin() + "/robot:generateAccessToken",
        "delegates": ["projects/-/serviceAccounts/middle"],
        "source_credentials": user(issuer),
    })
}

#[test]
fn a_user_acts_as_a_service_account_and_only_that_token_reaches_the_api() {
    let token = r#"{"accessToken": "robots-token", "expireTime": "2100-01-01T00:00:00Z"}"#;
    let issuer = issuer(3599);
    let api = echo_server();
    let iam = Server::start(|_| reply(200, &[], token));
    let fixture = fixture(&api, &impersonating(&issuer, &iam));
    for _ in 0..2 {
        assert_eq!(fixture.send("GET", &api, "/").unwrap().body, b"Bearer [hidden]");
    }
    assert_eq!(api.received()[1].headers["authorization"], "Bearer robots-token");
    let [request] = &iam.received()[..] else { panic!("one token serves both requests") };
    assert_eq!(request.headers["authorization"], "Bearer token-1");
    assert_eq!(request.headers["x-goog-user-project"], "payer");
    let delegates = ["projects/-/serviceAccounts/middle"];
    assert_eq!(
        serde_json::from_slice::<Value>(&request.body).unwrap(),
        json!({ "delegates": delegates, "scope": [SCOPE], "lifetime": "3600s" })
    );
    assert_eq!(fixture.gateway.exposure().values, ["1//refresh-token"]);
}

#[test]
fn a_refused_impersonation_names_the_role() {
    let issuer = issuer(3599);
    let api = echo_server();
    let iam = Server::start(|_| reply(403, &[], r#"{"error": {"message": "Permission denied"}}"#));
    let sent = fixture(&api, &impersonating(&issuer, &iam)).send("GET", &api, "/");
    let why = assert_fault(sent, Fault::Denied, "roles/iam.serviceAccountTokenCreator");
    assert!(why.contains("Permission denied") && api.received().is_empty(), "{why}");
}
