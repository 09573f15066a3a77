//! One row of results: our figure, the peer's, their ratio, and whether the ratio meets the target.

use std::{fmt, time::Duration};

pub struct Row {
    pub work: String,
    pub ours: Figure,
    /// The name and figure that ours is compared with: another program, or a fixed limit.
    pub peer: (String, Figure),
    pub target: Target,
}

#[derive(Clone, Copy)]
pub enum Figure {
    Time(Duration),
    Bytes(u64),
    /// An amount and its unit, such as `jobs/s` or `%`.
    Of(f64, &'static str),
}

#[derive(Clone, Copy)]
pub enum Target {
    /// Our figure is at least this many times the peer's.
    AtLeast(f64),
    /// Our figure is at most this many times the peer's.
    AtMost(f64),
    /// The peer's figure is at least this many times ours, so we are that much faster or smaller.
    TimesLess(f64),
}

impl Row {
    pub const HEADER: [&str; 6] = ["Work", "Ours", "Against", "Ratio", "Target", "Result"];

    pub fn new(
        work: impl Into<String>,
        ours: Figure,
        peer: (&str, Figure),
        target: Target,
    ) -> Self {
        Self { work: work.into(), ours, peer: (peer.0.into(), peer.1), target }
    }

    /// Creates a row with no peer, whose figure may not exceed `limit`.
    pub fn within(work: impl Into<String>, ours: Figure, limit: Figure) -> Self {
        Self::new(work, ours, ("limit", limit), Target::AtMost(1.0))
    }

    pub fn cells(&self) -> [String; 6] {
        let Self { work, ours, peer: (peer, theirs), target } = self;
        let share = ours.amount() / theirs.amount();
        let (ratio, target, is_met) = match *target {
            Target::AtLeast(least) => (share, format!(">= {least}"), share >= least),
            Target::AtMost(most) => (share, format!("<= {most}"), share <= most),
            Target::TimesLess(least) => {
                (share.recip(), format!(">= {least} times less"), share.recip() >= least)
            }
        };
        let result = if is_met { "met" } else { "MISSED" };
        let against = format!("{peer}: {theirs}");
        [work.clone(), ours.to_string(), against, format!("{ratio:.2}"), target, result.into()]
    }
}

impl Figure {
    fn amount(self) -> f64 {
        match self {
            Self::Time(time) => time.as_secs_f64(),
            Self::Bytes(bytes) => bytes as f64,
            Self::Of(amount, _) => amount,
        }
    }
}

impl fmt::Display for Figure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (amount, unit) = match (*self, self.amount()) {
            (Self::Time(_), seconds @ ..1e-3) => (seconds * 1e6, "µs"),
            (Self::Time(_), seconds @ ..1.0) => (seconds * 1e3, "ms"),
            (Self::Time(_), seconds) => (seconds, "s"),
            (Self::Bytes(_), bytes @ ..1e6) => (bytes / 1e3, "kB"),
            (Self::Bytes(_), bytes) => (bytes / 1e6, "MB"),
            (Self::Of(_, unit), amount) => (amount, unit),
        };
        // The number of decimals is chosen to show three significant digits.
        let decimals = usize::from(amount < 100.0) + usize::from(amount < 10.0);
        write!(f, "{amount:.decimals$} {unit}")
    }
}
