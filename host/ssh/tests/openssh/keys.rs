//! Tests of key files, passphrases, the agent and certificates.

use std::{fs, os::unix::net::UnixListener};

use schedhost_ssh::{Answers, Question, Target};
use schedhost_test_support::sshd::Sshd;

use crate::user::{User, target, text};

const FORMATS: [&[&str]; 7] = [
    &["-t", "ed25519"],
    &["-t", "ecdsa", "-b", "384"],
    &["-t", "rsa", "-b", "2048"],
    &["-t", "rsa", "-b", "2048", "-m", "PEM"],
    &["-t", "rsa", "-b", "2048", "-m", "PKCS8"],
    &["-t", "ecdsa", "-b", "521", "-m", "PKCS8"],
    &["-t", "ecdsa", "-m", "PEM"],
];
const LOCKED: &[&str] = &["-N", "open sesame", "-a", "1"];

/// Creates an authorised key with no `.pub` file, and makes it the only key for `lab`.
fn use_key(user: &User, sshd: &Sshd, options: &[&str]) {
    let name = options.concat().replace(' ', "");
    sshd.authorize(&user.key(&name, options));
    fs::remove_file(user.path(&format!("{name}.pub"))).unwrap();
    user.configure(sshd, &format!("IdentityFile ~/.ssh/{name}"));
}

#[tokio::test]
async fn every_kind_and_format_of_key_logs_in() {
    require_openssh!();
    let sshd = Sshd::start();
    let user = User::trusting(&sshd);
    for format in FORMATS {
        use_key(&user, &sshd, format);
        user.assert_logs_in().await;
    }
}

#[tokio::test]
async fn a_locked_key_asks_until_the_passphrase_is_right() {
    require_openssh!();
    let sshd = Sshd::start();
    let mut user = User::trusting(&sshd);
    let [supported @ .., old_ecdsa] = FORMATS;
    for format in supported {
        use_key(&user, &sshd, &[format, LOCKED].concat());
        let first = user.answer_question(&["needs a passphrase", "ssh-add"], "open barley").await;
        assert_eq!(user.answer_question(&["is wrong"], "open sesame").await, first);
        user.assert_logs_in().await;
    }
    use_key(&user, &sshd, &[old_ecdsa, LOCKED].concat());
    user.assert_refused(&["supported format", "ssh-add"]).await;
}

#[tokio::test]
async fn a_passphrase_is_asked_only_for_a_key_that_is_needed() {
    require_openssh!();
    let sshd = Sshd::start();
    let mut user = User::of(&sshd);
    user.key("id_rsa", LOCKED);
    sshd.authorize(&user.key("id_ecdsa", LOCKED));
    user.assert_logs_in().await;

    user.write("id_ed25519", "damaged");
    let question = user.answer_question(&["passphrase"], "").await;
    assert_eq!(question, Question::Passphrase { key: user.path("id_ecdsa") });
    user.assert_refused(&["id_rsa was refused", "no passphrase was given", "id_ed25519 (not a"])
        .await;
}

#[tokio::test]
async fn the_error_says_when_there_is_no_key() {
    require_openssh!();
    let sshd = Sshd::start();
    User::trusting(&sshd).assert_refused(&["no key to offer", "accepts publickey"]).await;
}

#[tokio::test]
async fn the_agent_signs_with_every_kind_of_key() {
    require_openssh!();
    let sshd = Sshd::start();
    for format in &FORMATS[..3] {
        let mut user = User::trusting(&sshd);
        sshd.authorize(&user.key("held", format));
        user.ssh_add("held");
        user.assert_logs_in().await;
    }
}

#[tokio::test]
async fn the_config_chooses_the_agent_and_its_keys() {
    require_openssh!();
    let sshd = Sshd::start();
    let mut user = User::trusting(&sshd);
    sshd.authorize(&user.key("held", &[]));
    user.ssh_add("held");
    fs::remove_file(user.path("held")).unwrap();

    for setting in ["IdentityAgent none", "IdentitiesOnly yes", "PubkeyAuthentication no"] {
        user.configure(&sshd, setting);
        user.assert_refused(&["no key to offer"]).await;
    }
    user.env.agent = None;
    for file in ["held", "held.pub"] {
        let settings = "IdentityAgent ~/.ssh/agent\nIdentitiesOnly yes\nIdentityFile ~/.ssh/";
        user.configure(&sshd, &format!("{settings}{file}"));
        user.assert_logs_in().await;
    }
}

#[tokio::test]
async fn key_files_work_when_the_agent_is_missing_or_silent() {
    require_openssh!();
    let sshd = Sshd::start();
    let mut user = User::of(&sshd);
    user.env.agent = Some(user.path("agent"));
    user.assert_logs_in().await;

    let _silent = UnixListener::bind(user.path("agent")).unwrap();
    user.assert_logs_in().await;
}

#[tokio::test]
async fn a_named_key_is_tried_before_the_agents_other_keys() {
    require_openssh!();
    let sshd = Sshd::with_config(&["MaxAuthTries 2"]);
    let mut user = User::trusting(&sshd);
    for name in ["a", "b", "c"] {
        user.key(name, &[]);
        user.ssh_add(name);
    }
    sshd.authorize(&user.key("right", &[]));
    user.ssh_add("right");
    user.assert_refused(&["no more tries", "IdentitiesOnly"]).await;

    user.open(&Target { key: Some(sshd.key()), ..target("lab") }).await.unwrap();
    user.configure(&sshd, "IdentityFile ~/.ssh/right");
    user.assert_logs_in().await;
}

#[tokio::test]
async fn certificates_are_found_beside_the_key_in_the_config_and_in_the_agent() {
    require_openssh!();
    for format in [FORMATS[0], FORMATS[2]] {
        let sshd = Sshd::start();
        let mut user = User::trusting(&sshd);
        sshd.authorize(&format!("cert-authority {}", user.key("authority", &[])));
        user.key("key", format);
        user.configure(&sshd, "IdentityFile ~/.ssh/key");
        user.assert_refused(&["key was refused"]).await;

        user.certify("authority", "key", &["-n", sshd.user()]);
        user.assert_logs_in().await;

        user.ssh_add("key");
        user.configure(&sshd, "");
        user.assert_logs_in().await;

        user.env.agent = None;
        let moved = user.path("moved");
        fs::rename(user.path("key-cert.pub"), &moved).unwrap();
        user.configure(
            &sshd,
            &format!("IdentityFile ~/.ssh/key\nCertificateFile {}", text(&moved)),
        );
        user.assert_logs_in().await;
    }
}

#[test]
fn answers_serialize_as_pairs_and_stay_out_of_logs() {
    let question = Question::Password { login: "me@lab".into() };
    let mut answers = Answers::default();
    let mut newer = Answers::default();
    answers.insert(question.clone(), "old".into());
    newer.insert(question, "secret".into());
    answers.extend(newer);

    let json = r#"[[{"Password":{"login":"me@lab"}},"secret"]]"#;
    assert_eq!(serde_json::to_string(&answers).unwrap(), json);
    let back: Answers = serde_json::from_str(json).unwrap();
    assert_eq!(serde_json::to_string(&back).unwrap(), json);
    assert!(!format!("{back:?}").contains("secret"));
}
