//! Tests of password logins, by both the password and the keyboard-interactive method.

use schedhost_ssh::Question;
use schedhost_test_support::{sshd::Sshd, suite};

use crate::user::{User, run};

const PASSWORD: &str = "correct hörse";
const INTERACTIVE: &[&str] =
    &["UsePAM yes", "KbdInteractiveAuthentication yes", "PasswordAuthentication no"];

fn server(lines: &[&str]) -> Option<Sshd> {
    let sshd = Sshd::with_password(PASSWORD, lines);
    if sshd.is_none() {
        suite::skip("ssh passwords", "root, unshare and openssl");
    }
    sshd
}

#[tokio::test]
async fn a_password_is_asked_until_it_is_right() {
    require_openssh!();
    // Without PAM, sshd offers keyboard-interactive and then has nothing to ask.
    for lines in [&[], INTERACTIVE, &["KbdInteractiveAuthentication yes"]] {
        let Some(sshd) = server(lines) else { return };
        let mut user = User::trusting(&sshd);
        user.key("id_ed25519", &[]);

        let question =
            user.answer_question(&["a password is needed", "password_env"], "wrong").await;
        let login = format!("{}@[127.0.0.1]:{}", sshd.user(), sshd.port());
        assert_eq!(question, Question::Password { login });
        user.answer_question(&["authentication failed: the password was refused"], PASSWORD).await;
        user.assert_logs_in().await;
    }
}

#[tokio::test]
async fn a_configured_password_avoids_every_question() {
    require_openssh!();
    for lines in [&[], INTERACTIVE] {
        let Some(sshd) = server(&[lines, &["MaxSessions 1"]].concat()) else { return };
        let mut user = User::trusting(&sshd);
        sshd.authorize(&user.key("id_ed25519", &["-N", "open sesame", "-a", "1"]));
        user.password = Some(PASSWORD);

        let connection = user.lab().await.unwrap();
        let _busy = connection.exec("cat").await.unwrap();
        assert_eq!(run(&connection, "echo second login").await, "second login\n");
    }
}

#[tokio::test]
async fn a_jump_host_never_sees_the_machines_password() {
    require_openssh!();
    let Some(sshd) = server(&[]) else { return };
    let mut user = User::trusting(&sshd);
    user.configure(&sshd, &format!("ProxyJump localhost:{}", sshd.port()));
    user.write("known_hosts", format!("* {}\n", sshd.host_key()));
    user.password = Some(PASSWORD);

    user.answer_question(&["jump host", "a password is needed"], PASSWORD).await;
    user.assert_logs_in().await;
}

#[tokio::test]
async fn a_server_may_want_a_key_and_a_password() {
    require_openssh!();
    let Some(sshd) = server(&["AuthenticationMethods publickey,password"]) else { return };
    let mut user = User::of(&sshd);
    user.answer_question(&["a password is needed"], PASSWORD).await;
    user.assert_logs_in().await;
}
