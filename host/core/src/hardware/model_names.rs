//! Compares the names that providers and drivers give to GPU models.

use itertools::Itertools;

/// These words mark accelerators that `nvidia-smi` does not list.
const OTHER_MAKERS: [&str; 10] =
    ["amd", "radeon", "instinct", "instinctmi", "mi", "rx", "intel", "arc", "gaudi", "tpu"];

/// Returns whether a name is that of an accelerator which is not NVIDIA's.
pub fn is_other_maker(name: &str) -> bool {
    words(name).iter().any(|word| OTHER_MAKERS.contains(&word.as_str()))
}

/// Returns whether two names are certainly of different models. Providers and drivers agree on
/// little but the model's number, so this compares the numbers, and checks whether a promised Ti or
/// Super is missing.
pub fn is_other_model(found: &str, offered: &str) -> bool {
    let found = words(found);
    let offered = words(offered);
    let found_numbers = model_numbers(&found);
    let offered_numbers = model_numbers(&offered);
    if found_numbers.is_empty() || offered_numbers.is_empty() {
        return false;
    }
    let mut pairs = found_numbers.iter().cartesian_product(&offered_numbers);
    let shares_a_number = pairs.any(|((series, number), (other_series, other_number))| {
        number == other_number && (series.ends_with(other_series) || other_series.ends_with(series))
    });
    let is_missing = |spellings: &[&str]| {
        let is_in = |name: &[String]| name.iter().any(|word| spellings.contains(&word.as_str()));
        is_in(&offered) && !is_in(&found)
    };
    // vast.ai shortens both Super and Server Edition to S.
    !shares_a_number || is_missing(&["ti"]) || is_missing(&["s", "super", "server"])
}

/// Returns each number that may be the model's, with the letters of its series: `("a", "100")`.
fn model_numbers(words: &[String]) -> Vec<(&str, &str)> {
    // A number after these words identifies a socket, a kind of memory, or a board that some
    // drivers report in place of the model.
    const NOT_A_SERIES: [&str; 3] = ["sxm", "hbm", "pg"];
    let mut numbers = Vec::new();
    for (at, word) in words.iter().enumerate() {
        let before = at.checked_sub(1).map_or("", |before| words[before].as_str());
        let is_size = words.get(at + 1).is_some_and(|unit| unit == "gb" || unit == "gib");
        if before == "pg" {
            return Vec::new();
        }
        if word.starts_with(char::is_numeric) && !is_size && !NOT_A_SERIES.contains(&before) {
            let series = if before.len() <= 2 { before } else { "" };
            numbers.push((series, word.as_str()));
        }
    }
    numbers
}

/// Splits a name into runs of letters and runs of digits, in lower case.
fn words(name: &str) -> Vec<String> {
    let runs = name.chars().chunk_by(|c| (c.is_alphabetic(), c.is_numeric()));
    let runs = runs.into_iter().filter(|((letters, digits), _)| *letters || *digits);
    runs.map(|(_, run)| run.flat_map(char::to_lowercase).collect()).collect()
}
