//! Tests the built-in adapters over HTTPS, which is how they reach the real providers.

use std::fs;

use schedhost_test_support::{require, tls::Authority};
use serde_json::json;

use super::{Provider, Rig, TOTAL};
use crate::world::Running;

on_both_clouds!(a_job_runs_over_tls_and_an_untrusted_server_is_sent_nothing);

fn a_job_runs_over_tls_and_an_untrusted_server_is_sent_nothing(rig: Rig) {
    require!("TLS", "openssl");
    let rig = rig.with_job("command = 'true'");
    let authority = Authority::generate("ours");
    let https = authority.proxy(rig.cloud.endpoint());
    let mut files = vec![rig.project().join("schedhost.toml")];
    if rig.provider == Provider::Gce {
        files.push(rig.cloud.service_account_file().into());
    }
    for file in files {
        let text = fs::read_to_string(&file).unwrap();
        fs::write(file, text.replace(rig.cloud.endpoint(), &https.origin())).unwrap();
    }
    let trusting = |trusted: &Authority, command: &str| {
        let mut command = rig.command(&[command]);
        Running::start(command.env("SSL_CERT_FILE", trusted.certificate())).finish()
    };

    let refused = trusting(&Authority::generate("another"), "offers");
    assert_ne!(refused.says(&["is not trusted", "UnknownIssuer"]).code, Some(0));
    assert!(https.received().is_empty());
    assert_eq!(rig.cloud.ledger()["requests"], json!([]));

    trusting(&authority, "run").exits(0);
    rig.assert_cleaned_up(TOTAL);
    let received = https.received();
    assert_eq!(received.len(), rig.cloud.ledger()["requests"].as_array().unwrap().len());
    assert!(rig.provider != Provider::Gce || received[0].path == "/token");
}
