//! The questions that only a person can answer during a login, and the answers to them.

use std::{collections::BTreeMap, fmt, path::PathBuf};

use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// Connecting fails with a question; the caller asks it, stores the answer and connects again.
///
/// The `Display` text is the prompt.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Question {
    /// The passphrase of a private key. An empty answer skips the key.
    Passphrase { key: PathBuf },
    /// The password of `user@host`.
    Password { login: String },
    /// Whether to trust a host seen for the first time. Any answer is a yes.
    TrustHost { host: String, fingerprint: String },
}

impl Question {
    /// Returns advice for avoiding this question when nobody can be asked.
    pub(crate) fn alternative(&self) -> &'static str {
        match self {
            Self::Passphrase { .. } => "load the key into ssh-agent with `ssh-add`",
            Self::Password { .. } => {
                "set `password_env` for the machine, or install a key with `ssh-copy-id`"
            }
            Self::TrustHost { .. } => {
                "connect once with `ssh`, or set `StrictHostKeyChecking accept-new` in \
                 ~/.ssh/config"
            }
        }
    }
}

impl fmt::Display for Question {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Passphrase { key } => write!(f, "Passphrase for {}", key.display()),
            Self::Password { login } => write!(f, "Password for {login}"),
            Self::TrustHost { host, fingerprint } => {
                write!(f, "Trust {host}, whose host key is {fingerprint}?")
            }
        }
    }
}

/// The answers given so far. They are secrets: keep them in memory only.
#[derive(Clone, Default)]
pub struct Answers(BTreeMap<Question, String>);

impl Answers {
    /// Stores an answer, in place of any earlier one to the same question.
    pub fn insert(&mut self, question: Question, answer: String) {
        self.0.insert(question, answer);
    }

    /// Adds the answers of `other`, which replace earlier answers to the same questions.
    pub fn extend(&mut self, other: Answers) {
        self.0.extend(other.0);
    }

    pub(crate) fn get(&self, question: &Question) -> Option<&str> {
        self.0.get(question).map(String::as_str)
    }
}

impl fmt::Debug for Answers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.0.keys()).finish()
    }
}

// Answers are serialized as a list of pairs, because the keys of a JSON object must be strings.
impl Serialize for Answers {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(&self.0)
    }
}

impl<'de> Deserialize<'de> for Answers {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Vec::deserialize(deserializer).map(|pairs| Self(pairs.into_iter().collect()))
    }
}
