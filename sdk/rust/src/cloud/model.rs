//! GPU names, as users type them and as providers and `nvidia-smi` print them.
//!
//! The host compiles this same file, so that it and its plugins follow one rule. The file must
//! therefore use only the standard library.

use std::{collections::BTreeSet, ops::RangeInclusive};

/// Words that make another card of a model. A single letter after the model's number does too.
const VARIANTS: [&str; 5] = ["ti", "super", "ada", "laptop", "pro"];
/// Words that a provider may leave out of any name.
const MAKERS: [&str; 6] = ["nvidia", "geforce", "amd", "gpu", "generation", "edition"];
/// Words that a provider may leave out of a name that has a number.
const BRANDS: [&str; 5] = ["rtx", "gtx", "tesla", "quadro", "instinct"];
/// Like single letters, these belong to the number that follows them, as in GH200.
const SERIES: [&str; 5] = ["gh", "gb", "gp", "gv", "mi"];

/// Returns whether `wanted` names `model`, judging by the names alone.
///
/// Case, spacing and the maker's words do not matter: `RTX_3090` names "NVIDIA GeForce RTX 3090".
/// A variant is another card: `RTX 4090` names no "RTX 4090D", and `L40` no "L40S". `A100 80GB`
/// names "A100 SXM4", which states no size, so use [`is_gpu`] where the memory is known.
pub fn is_model(model: &str, wanted: &str) -> bool {
    let model = Name::parse(model);
    let wanted = Name::parse(wanted);
    model.is_card(&wanted) && (model.sizes.is_empty() || model.states_sizes_of(&wanted))
}

/// Returns whether `wanted` names a GPU of this model and memory. A size in `wanted`, as in `A100
/// 80GB`, must be stated in the model's name or agree with the memory.
pub fn is_gpu(model: &str, vram_mib: u64, wanted: &str) -> bool {
    let model = Name::parse(model);
    let wanted = Name::parse(wanted);
    let has_memory = wanted.vram_range().is_some_and(|range| range.contains(&vram_mib));
    model.is_card(&wanted) && (has_memory || model.states_sizes_of(&wanted))
}

/// Returns the range of MiB that a GPU may report if it has the size in `wanted`, such as the 80GB
/// of `A100 80GB`. An adapter can search by this range.
pub fn vram_range(wanted: &str) -> Option<RangeInclusive<u64>> {
    Name::parse(wanted).vram_range()
}

/// The parts of a GPU's name, in lower case and with abbreviations spelt out.
#[derive(Default)]
struct Name {
    /// Every part but the sizes.
    words: BTreeSet<String>,
    /// The first number, with the letters of its series: `4090` or `a100`.
    number: Option<String>,
    /// The memory sizes in gigabytes. The two numbers of a MIG profile, such as `1g.5gb`, both
    /// count.
    sizes: Vec<u64>,
}

impl Name {
    fn parse(text: &str) -> Self {
        let runs = runs(text);
        let runs: Vec<_> = runs.iter().map(String::as_str).collect();
        let mut name = Self::default();
        let mut rest = runs.as_slice();
        while !rest.is_empty() {
            rest = name.read_part(rest);
        }
        name
    }

    /// Reads one part from the front of `runs`, and returns what follows it.
    fn read_part<'a>(&mut self, runs: &'a [&'a str]) -> &'a [&'a str] {
        let (word, rest) = match runs {
            [size, "g" | "gb" | "gib", rest @ ..] if is_number(size) => {
                self.sizes.push(size.parse().unwrap_or(u64::MAX));
                return rest;
            }
            // A card has one generation of SXM, and `nvidia-smi` calls the SXM H100 "HBM3".
            ["sxm", "2" | "3" | "4" | "5" | "6", rest @ ..] | ["hbm", "3", rest @ ..] => {
                ("sxm", rest)
            }
            [series, digits, rest @ ..]
                if (is_letter(series) || SERIES.contains(series))
                    && is_number(digits)
                    && !matches!(rest, ["gb" | "gib", ..]) =>
            {
                return self.read_number(format!("{series}{digits}"), rest);
            }
            [digits, rest @ ..] if is_number(digits) => {
                return self.read_number((*digits).to_owned(), rest);
            }
            ["q", rest @ ..] => ("quadro", rest),
            ["ws", rest @ ..] => ("workstation", rest),
            // Every Blackwell card that has the word in its name is an RTX PRO.
            ["blackwell", rest @ ..] => ("pro", rest),
            [word, rest @ ..] => (*word, rest),
            [] => return runs,
        };
        self.words.insert(word.to_owned());
        rest
    }

    /// Records a number. If it is the model's number, the letter after it is read too.
    fn read_number<'a>(&mut self, number: String, rest: &'a [&'a str]) -> &'a [&'a str] {
        self.words.insert(number.clone());
        if self.number.is_some() {
            return rest;
        }
        let has_series = !is_number(&number);
        self.number = Some(number);
        let (suffix, rest) = match rest {
            ["s", rest @ ..] if self.words.contains("pro") => ("server".to_owned(), rest),
            ["s", rest @ ..] if !has_series => ("super".to_owned(), rest),
            // The dash keeps it apart from a letter that is a word, as in "Titan X".
            [letter, rest @ ..] if is_letter(letter) => (format!("-{letter}"), rest),
            _ => return rest,
        };
        self.words.insert(suffix);
        rest
    }

    /// Returns whether this is the card that `wanted` names, whatever its size.
    fn is_card(&self, wanted: &Self) -> bool {
        let has_number = wanted.number.is_some();
        let is_optional =
            |word: &str| MAKERS.contains(&word) || (has_number && BRANDS.contains(&word));
        // A name such as `GeForce` has nothing else to go by.
        let needs_every_word = wanted.words.iter().all(|word| is_optional(word));
        let mut needed = wanted.words.iter().filter(|word| needs_every_word || !is_optional(word));
        let is_variant =
            |word: &&String| VARIANTS.contains(&word.as_str()) || word.starts_with('-');
        let mut variants = self.words.iter().filter(is_variant);
        // A name with no number, such as `MIG`, stands for a family and all its variants.
        needed.all(|word| self.words.contains(word))
            && (!has_number || variants.all(|word| wanted.words.contains(word)))
    }

    fn states_sizes_of(&self, wanted: &Self) -> bool {
        wanted.sizes.iter().all(|size| self.sizes.contains(size))
    }

    /// A card reports up to a tenth less than its size, since error correction takes some.
    fn vram_range(&self) -> Option<RangeInclusive<u64>> {
        let [size] = self.sizes[..] else { return None };
        let mib = size.saturating_mul(1024);
        Some(mib - mib / 10..=mib.saturating_add(mib / 20))
    }
}

/// Returns the runs of letters and of digits in `text`, in lower case.
fn runs(text: &str) -> Vec<String> {
    let characters: Vec<_> = text.to_lowercase().chars().collect();
    let kind = |character: &char| (character.is_alphabetic(), character.is_numeric());
    let mut runs = Vec::new();
    for run in characters.chunk_by(|a, b| kind(a) == kind(b)) {
        if !run[0].is_alphanumeric() {
            continue;
        }
        // Known words may be run together, as in "RTXA6000" and "InstinctMI100".
        let run = String::from_iter(run);
        let mut rest = run.as_str();
        while let Some(word) = leading_word(rest) {
            runs.push(word.to_owned());
            rest = &rest[word.len()..];
        }
        runs.push(rest.to_owned());
    }
    runs
}

/// Returns the known word that `run` begins with, if more follows it.
fn leading_word(run: &str) -> Option<&'static str> {
    let mut known = MAKERS.into_iter().chain(BRANDS);
    let word = known.find(|word| run.len() > word.len() && run.starts_with(word));
    word.or((run == "tisuper").then_some("ti"))
}

fn is_number(run: &str) -> bool {
    run.chars().all(char::is_numeric)
}

fn is_letter(run: &str) -> bool {
    run.len() == 1 && !is_number(run)
}
