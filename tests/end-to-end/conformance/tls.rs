//! Tests the Lambda example adapter over HTTPS.

use schedhost_test_support::{require, tls::Authority};

use super::lambda::{KEY, Lambda};
use crate::world::{Running, World, checkout};

#[test]
fn the_lambda_example_works_over_tls_and_sends_nothing_to_an_untrusted_server() {
    require!("TLS", "openssl");
    let lambda = Lambda::start();
    let world = World::new().with_variable("KEY", KEY);
    let authority = Authority::generate("ours");
    let https = authority.proxy(&lambda.server.origin());
    let plugin = checkout().join("examples/plugins/lambda.wasm").display().to_string();
    let test_plugin = |trusted: &Authority| {
        let mut command = world.command(&["plugin", "test", &plugin, "--set", "pace=0"]);
        command.args(["--endpoint", &https.origin(), "--key-env", "KEY", "--patience", "2s"]);
        Running::start(command.env("SSL_CERT_FILE", trusted.certificate())).finish()
    };

    test_plugin(&Authority::generate("another")).exits(2).says(&["certificate", "is not trusted"]);
    assert!(https.received().is_empty());

    test_plugin(&authority).exits(0);
    let account = lambda.account();
    assert_eq!((account.launches, account.instances.len()), (2, 0));
}
