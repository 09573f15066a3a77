//! A test user, who has a temporary home folder and may run an agent.

use std::{
    fs,
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
};

use schedhost_ssh::{Answers, Connection, Environment, Error, Target};
use schedhost_test_support::{
    sshd::{Sshd, keygen, public_key},
    wait,
};
use tempfile::TempDir;
use tokio::io::AsyncReadExt;

pub struct User {
    pub env: Environment,
    pub answers: Answers,
    pub password: Option<&'static str>,
    agent: Option<Child>,
    _home: TempDir,
}

impl User {
    pub fn new() -> Self {
        let home = TempDir::new().unwrap();
        fs::create_dir(home.path().join(".ssh")).unwrap();
        let env = Environment { home: home.path().into(), agent: None, ..Environment::current() };
        Self { env, answers: Answers::default(), password: None, agent: None, _home: home }
    }

    /// Creates a user who trusts `sshd` and calls it `lab`, but has no key yet.
    pub fn trusting(sshd: &Sshd) -> Self {
        let user = Self::new();
        fs::copy(sshd.known_hosts(), user.path("known_hosts")).unwrap();
        user.configure(sshd, "");
        user
    }

    /// Creates a user for whom `ssh lab` works.
    pub fn of(sshd: &Sshd) -> Self {
        let user = Self::trusting(sshd);
        fs::copy(sshd.key(), user.path("id_ed25519")).unwrap();
        user
    }

    /// Returns the path of a file in ~/.ssh.
    pub fn path(&self, name: &str) -> PathBuf {
        self.env.home.join(".ssh").join(name)
    }

    pub fn write(&self, name: &str, text: impl AsRef<[u8]>) {
        fs::write(self.path(name), text).unwrap();
    }

    /// Writes a config in which `lab` is `sshd`, with `settings` first.
    pub fn configure(&self, sshd: &Sshd, settings: &str) {
        let port = sshd.port();
        self.write("config", format!("Host lab\n{settings}\nHostName 127.0.0.1\nPort {port}\n"));
    }

    /// Creates a key in ~/.ssh and returns its public key.
    pub fn key(&self, name: &str, options: &[&str]) -> String {
        keygen(&self.path(name), options);
        public_key(&self.path(name))
    }

    /// Signs `key` with `authority`, which creates `KEY-cert.pub`.
    pub fn certify(&self, authority: &str, key: &str, options: &[&str]) {
        let mut command = Command::new("ssh-keygen");
        command.arg("-s").arg(self.path(authority)).args(["-I", "test"]).args(options);
        run_successfully(command.arg(self.path(key)));
    }

    /// Adds a key to the agent, which is started if need be.
    pub fn ssh_add(&mut self, key: &str) {
        let socket = self.path("agent");
        if self.agent.is_none() {
            let mut command = Command::new("ssh-agent");
            command.args(["-D", "-a"]).arg(&socket).stdout(Stdio::null());
            self.agent = Some(command.spawn().unwrap());
            wait::until("the agent listens", || {
                std::os::unix::net::UnixStream::connect(&socket).is_ok()
            });
            self.env.agent = Some(socket.clone());
        }
        run_successfully(Command::new("ssh-add").arg(self.path(key)).env("SSH_AUTH_SOCK", socket));
    }

    pub async fn open(&self, target: &Target) -> Result<Connection, Error> {
        Connection::open_in(&self.env, target, self.password, &self.answers).await
    }

    pub async fn lab(&self) -> Result<Connection, Error> {
        self.open(&target("lab")).await
    }

    /// Asserts that `lab` accepts the login and runs a command.
    pub async fn assert_logs_in(&self) {
        assert_eq!(run(&self.lab().await.unwrap(), "echo in").await, "in\n");
    }

    /// Asserts that connecting to `lab` fails permanently, with an error that contains `words`.
    pub async fn assert_refused(&self, words: &[&str]) {
        let error = self.lab().await.unwrap_err();
        assert!(!error.is_transient() && error.question().is_none(), "{error:?}");
        assert_mentions(&error, words);
    }

    /// Asserts that connecting to `lab` fails with a question and an error that contains `words`.
    /// Stores `answer`, and returns the question.
    pub async fn answer_question(
        &mut self,
        words: &[&str],
        answer: &str,
    ) -> schedhost_ssh::Question {
        let error = self.lab().await.unwrap_err();
        assert_mentions(&error, words);
        assert!(!error.is_transient());
        let question = error.question().unwrap().clone();
        self.answers.insert(question.clone(), answer.into());
        question
    }
}

impl Drop for User {
    fn drop(&mut self) {
        if let Some(agent) = &mut self.agent {
            agent.kill().and_then(|()| agent.wait()).unwrap();
        }
    }
}

pub fn target(destination: &str) -> Target {
    Target { destination: destination.into(), ..Target::default() }
}

pub async fn run(connection: &Connection, command: &str) -> String {
    let mut output = String::new();
    connection.exec(command).await.unwrap().read_to_string(&mut output).await.unwrap();
    output
}

#[track_caller]
pub fn assert_mentions(error: &Error, words: &[&str]) {
    for word in words {
        assert!(error.to_string().contains(word), "{word:?} is not in: {error}");
    }
}

pub fn run_successfully(command: &mut Command) -> String {
    let output = command.stdin(Stdio::null()).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

pub fn text(path: &Path) -> &str {
    path.to_str().unwrap()
}

/// Waits without holding up the tasks that the condition depends on.
pub fn until(what: &str, condition: impl FnMut() -> bool) {
    tokio::task::block_in_place(|| wait::until(what, condition));
}

pub fn login_count(sshd: &Sshd) -> usize {
    sshd.log().matches("Accepted ").count()
}
