//! Tests the start-up script by running it in real shells.

use std::{fs, os::unix::fs::PermissionsExt, process::Command};

use super::*;

#[test]
fn the_variables_are_saved_exactly_but_for_secrets_and_the_key_is_added_once() {
    let order = Order { public_key: format!("{KEY} it's"), ..Order::sample(offers().remove(0)) };
    let script = Script::new().reply(CREATE, 200, r#"{"success":true,"new_contract":7}"#);
    Vast::default().create(&order).unwrap();
    let body = script.request(0).body_json();

    let home = tempfile::tempdir().unwrap();
    let awkward = "a 'b' \"c\" $(d) `e` \\n & é\nexport HOME=f\n";
    for shell in ["bash", "sh"] {
        let mut onstart = Command::new(shell);
        onstart.args(["-c", body["onstart"].as_str().unwrap()]).env_clear();
        onstart.env("HOME", home.path()).env("PATH", "/image/bin:/usr/bin:/bin");
        onstart.env("AWKWARD", awkward).env("not.a.name", "1");
        onstart.env("CONTAINER_API_KEY", "secret").env("JUPYTER_TOKEN", "secret");
        assert!(onstart.status().unwrap().success());

        let file = home.path().join(".schedhost-environment");
        assert_eq!(fs::metadata(&file).unwrap().permissions().mode() & 0o777, 0o600);
        assert!(!fs::read_to_string(&file).unwrap().contains("secret"));
        let show = r#". "$0"; printf '%s|' "$AWKWARD" "${PATH#/venv/main/bin:}" "${HOME-}""#;
        let shown = Command::new("/bin/sh").args(["-c", show]).arg(file).env_clear().output();
        let shown = String::from_utf8(shown.unwrap().stdout).unwrap();
        assert_eq!(shown, format!("{awkward}|/image/bin:/usr/bin:/bin||"));
    }
    let keys = fs::read_to_string(home.path().join(".ssh/authorized_keys")).unwrap();
    assert_eq!(keys.trim(), order.public_key);
    assert!(home.path().join(".no_auto_tmux").exists());
}
