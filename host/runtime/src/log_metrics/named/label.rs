//! Reads the words around a metric's name that distinguish its series, such as `val` in `val loss`.

use std::sync::LazyLock;

use regex::Regex;

use super::text::{is_counter, pattern};

/// How many words before a name are searched for its label, which bounds the work on a long line.
const MAX_WORDS: usize = 60;
const MAX_QUALIFIER_BYTES: usize = 40;
const MAX_BYTES_AFTER: usize = 1024;

/// Words that often stand before a name and do not make it another metric.
const FILLER_WORDS: &str = "a an and at current debug done final finished has info is its last \
    latest ms now of s sec seconds the warn warning with";

/// The part of the data on which a value was measured.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Split {
    Train,
    Validation,
    Dev,
    Eval,
    Test,
}

impl Split {
    pub fn parse(word: &str) -> Option<Self> {
        match word.to_ascii_lowercase().as_str() {
            "train" | "training" => Some(Self::Train),
            "val" | "valid" | "validate" | "validation" | "validating" => Some(Self::Validation),
            "dev" => Some(Self::Dev),
            "eval" | "evaluate" | "evaluation" | "evaluating" => Some(Self::Eval),
            "test" | "testing" => Some(Self::Test),
            _ => None,
        }
    }

    pub fn word(self) -> &'static str {
        match self {
            Self::Train => "train",
            Self::Validation => "val",
            Self::Dev => "dev",
            Self::Eval => "eval",
            Self::Test => "test",
        }
    }
}

/// The words that identify one series of a metric. A name that stands alone has the default label.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Label {
    pub split: Option<Split>,
    /// The word just before the name, such as `policy` or `best`.
    pub qualifier: Option<String>,
}

impl Label {
    /// Reads the label from the `text` before `name` on its line, and from the text `after` it.
    pub fn around(text: &str, name: &str, after: &str) -> Self {
        let (adjacent, earlier) = last_word(text).unzip();
        if let Some(split) = adjacent.and_then(Split::parse) {
            let word = earlier.and_then(last_word).map(|(word, _)| word);
            return Self { split: Some(split), qualifier: word.and_then(qualifier) };
        }
        // A counter or a learning rate is the same for every split, and a name such as `val_loss`
        // already includes its split.
        let names_split =
            name.split(|c: char| !c.is_alphabetic()).any(|w| Split::parse(w).is_some());
        let is_shared = is_counter(name) || ["lr", "learning_rate"].contains(&name);
        let split = if names_split || is_shared {
            None
        } else {
            nearest_split(text).or_else(|| split_after(after))
        };
        Self { split, qualifier: adjacent.and_then(qualifier) }
    }

    /// Returns the label of a table row whose first cell is this text.
    pub fn of_row(text: &str) -> Self {
        match Split::parse(text) {
            Some(split) => Self { split: Some(split), qualifier: None },
            None => Self { split: None, qualifier: Some(schedhost_core::one_line(text, 40)) },
        }
    }

    /// Returns the name that a job would list to get the values with this label.
    pub fn apply_to(&self, name: &str) -> String {
        let words = [self.split.map(Split::word), self.qualifier.as_deref(), Some(name)];
        words.into_iter().flatten().collect::<Vec<_>>().join(" ")
    }
}

pub(super) fn ends_with_split(text: &str) -> bool {
    last_word(text).is_some_and(|(word, _)| Split::parse(word).is_some())
}

/// Returns the word before the single space that ends `text`, and all the text before that word.
fn last_word(text: &str) -> Option<(&str, &str)> {
    let text = text.strip_suffix(' ')?;
    let earlier = text.trim_end_matches(|c: char| c.is_alphanumeric() || c == '-');
    let word = &text[earlier.len()..];
    let is_own_word = !earlier.ends_with(['/', '.', '_']);
    let is_value = earlier.ends_with('=') && Split::parse(word).is_none();
    (!word.is_empty() && is_own_word && !is_value).then_some((word, earlier))
}

fn qualifier(word: &str) -> Option<String> {
    let lower = word.to_lowercase();
    let is_word = word.starts_with(char::is_alphabetic)
        && (lower.starts_with("top") || !word.contains(|c: char| c.is_ascii_digit()));
    let is_filler = FILLER_WORDS.split(' ').any(|filler| filler == lower);
    let is_number = ["nan", "inf"].contains(&lower.as_str());
    let counts = is_word && !is_filler && !is_number && word.len() <= MAX_QUALIFIER_BYTES;
    counts.then(|| word.to_owned())
}

/// Returns the split that was named last, other than in a path or in a name such as `val_acc`.
fn nearest_split(text: &str) -> Option<Split> {
    let words = text.rsplit(|c: char| !c.is_alphanumeric() && !"_/.-".contains(c));
    let words = words.filter(|word| !word.is_empty()).take(MAX_WORDS);
    let words = words.map(|word| word.trim_matches(['.', '-']));
    // `val_epoch 3: loss=0.5` is about validation as a whole, while `val_acc` is one metric.
    words.map(|word| word.strip_suffix("_epoch").unwrap_or(word)).find_map(Split::parse)
}

/// Returns the split in `: 0.5 (val)`, or in a later field such as `"split": "val"` or `phase=val`.
fn split_after(text: &str) -> Option<Split> {
    static SPLIT: LazyLock<Regex> = LazyLock::new(|| {
        let in_brackets = r"^\W*[0-9][^\s,]* *[(\[](\w+)[)\]]";
        let in_field = r#"\b(?:split|phase|mode|stage|set|subset|dataset)["']? *[:=] *["']?(\w+)"#;
        pattern(&format!("{in_brackets}|{in_field}"))
    });
    let mut found = SPLIT.captures_iter(&text[..text.floor_char_boundary(MAX_BYTES_AFTER)]);
    found.find_map(|captures| Split::parse(captures.get(1).or(captures.get(2))?.as_str()))
}
