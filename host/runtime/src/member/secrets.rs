//! A job's secrets, which a daemon that has taken over may learn only later.

use schedhost_core::one_line;
use schedhost_fleet::{Mask, Secrets};
use tokio::sync::watch;

const MAX_TEXT_CHARS: usize = 2000;

#[derive(Clone)]
pub(crate) struct JobSecrets {
    names: Vec<String>,
    values: watch::Receiver<Secrets>,
}

impl JobSecrets {
    pub fn new(names: Vec<String>, values: watch::Receiver<Secrets>) -> Self {
        Self { names, values }
    }

    pub fn known(&self) -> Secrets {
        self.values.borrow().clone()
    }

    pub fn missing(&self) -> Vec<String> {
        let known = self.values.borrow();
        self.names.iter().filter(|name| !known.contains_key(*name)).cloned().collect()
    }

    /// Returns whether every secret is known. A log may hold any of them, so it can be masked, and
    /// is downloaded, only then.
    pub fn are_all_known(&self) -> bool {
        self.missing().is_empty()
    }

    pub async fn wait_for_all(&self) -> Secrets {
        let mut values = self.values.clone();
        while !self.are_all_known() {
            if values.changed().await.is_err() {
                return std::future::pending().await;
            }
        }
        self.known()
    }

    pub fn mask(&self, text: &str) -> String {
        Mask::of(self.values.borrow().values()).text(text).to_string()
    }

    /// Prepares text from the machine to be stored, as one line without the secrets.
    pub fn masked_line(&self, text: &str) -> String {
        one_line(&self.mask(text), MAX_TEXT_CHARS)
    }
}
