//! The signals that a user can send to a job.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

/// A POSIX signal. It is sent by name, since the numbers differ between systems.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum Signal {
    Hup,
    Int,
    Quit,
    Kill,
    Usr1,
    Usr2,
    Term,
    Cont,
    Stop,
}

impl Signal {
    /// Every signal, with its number on Linux.
    const ALL: [(Self, &str); 9] = [
        (Self::Hup, "1"),
        (Self::Int, "2"),
        (Self::Quit, "3"),
        (Self::Kill, "9"),
        (Self::Usr1, "10"),
        (Self::Usr2, "12"),
        (Self::Term, "15"),
        (Self::Cont, "18"),
        (Self::Stop, "19"),
    ];

    /// Returns whether sending this signal cancels the job.
    pub fn cancels(self) -> bool {
        matches!(self, Self::Int | Self::Quit | Self::Kill | Self::Term)
    }
}

impl fmt::Display for Signal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_uppercase())
    }
}

impl FromStr for Signal {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let upper = text.to_uppercase();
        let name = upper.strip_prefix("SIG").unwrap_or(&upper);
        let found = Self::ALL.iter().find(|(s, number)| s.to_string() == name || *number == name);
        found.map(|&(signal, _)| signal).ok_or_else(|| {
            format!("use one of {}", Self::ALL.map(|(signal, _)| signal.to_string()).join(", "))
        })
    }
}
