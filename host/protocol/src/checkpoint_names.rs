//! Classifies a checkpoint's files by their names, following the conventions of common trainers.

use std::path::Path;

const TEXT_EXTENSIONS: [&str; 4] = ["txt", "csv", "tsv", "jsonl"];
const LOG_WORDS: [&str; 5] = ["log", "logs", "metrics", "stdout", "stderr"];
const WEIGHTS_EXTENSIONS: [&str; 12] = [
    "pt",
    "pth",
    "ckpt",
    "safetensors",
    "bin",
    "npz",
    "npy",
    "pkl",
    "distcp",
    "h5",
    "keras",
    "msgpack",
];
/// These are the extensions of text, tables and media, which an evaluation may write after a save.
const REPORT_EXTENSIONS: [&str; 19] = [
    "json", "jsonl", "yaml", "yml", "toml", "xml", "txt", "md", "html", "csv", "tsv", "png", "jpg",
    "jpeg", "gif", "svg", "pdf", "wav", "mp4",
];
const TEMPORARY_WORDS: [&str; 4] = ["tmp", "temp", "partial", "incomplete"];
/// If a name contains one of these words, its number identifies a save, as in `checkpoint-500`.
const SAVE_WORDS: [&str; 13] = [
    "checkpoint",
    "ckpt",
    "step",
    "epoch",
    "iter",
    "update",
    "round",
    "save",
    "snap",
    "model",
    "optim",
    "state",
    "weights",
];
/// If a name contains one of these words, its number identifies a shard, as in `model-1-of-4`.
const PART_WORDS: [&str; 9] =
    ["rank", "shard", "part", "of", "worker", "node", "fold", "seed", "layer"];
/// Files with these in their names are not rewritten by every save.
const RARELY_REWRITTEN_WORDS: [&str; 9] =
    ["best", "config", "cfg", "settings", "options", "args", "hparams", "info", "pid"];

/// Returns whether a file's name suggests that it records how training went.
pub fn is_log(path: &Path) -> bool {
    is_certainly_log(path) || is_ambiguous_log(path)
}

fn is_certainly_log(path: &Path) -> bool {
    let name = file_name(path);
    // Lightning writes `hparams.yaml` beside its logs whenever it starts.
    has_extension(path, &["log", "wandb"]) || name.contains("tfevents") || name == "hparams.yaml"
}

/// Returns whether a file is named like a log, but may be what a program resumes from, like
/// `model.out`.
pub fn is_ambiguous_log(path: &Path) -> bool {
    let is_text_log = is_text(path) && has_word(&file_name(path), &LOG_WORDS);
    (is_text_log || has_extension(path, &["out", "err"])) && !is_certainly_log(path)
}

/// Returns whether a file has a format to which programs append lines.
pub fn is_text(path: &Path) -> bool {
    has_extension(path, &TEXT_EXTENSIONS)
}

/// Returns whether a save is of no use without this file. Weights have too many formats to list, so
/// any file counts unless it is known to be something else.
pub fn is_essential(path: &Path) -> bool {
    is_trainer_state(path) || !has_extension(path, &REPORT_EXTENSIONS)
}

/// Returns whether this is the state file of Hugging Face's `Trainer`. Without that file, the
/// trainer may silently restart from step 0.
pub fn is_trainer_state(path: &Path) -> bool {
    file_name(path) == "trainer_state.json"
}

pub fn is_weights(path: &Path) -> bool {
    has_extension(path, &WEIGHTS_EXTENSIONS)
}

/// Returns whether a file, or a folder above it, is waiting to be renamed into place.
pub fn is_temporary(path: &Path) -> bool {
    path.iter().any(|name| {
        let name = name.to_string_lossy().to_lowercase();
        // Python's `tempfile` gives names such as `tmpa1b2c3d4`.
        let is_from_tempfile = name.starts_with("tmp") && name.len() == 11 && !name.contains('.');
        // A leading word is not enough, since `temp_scaling.pt` is an ordinary name.
        let after_first_word = name.trim_start_matches(|c: char| c.is_ascii_alphabetic());
        is_from_tempfile
            || name.starts_with("tmp-")
            || name.starts_with(".tmp")
            || name.ends_with(".part")
            || has_word(after_first_word, &["tmp"])
            || has_extension(Path::new(&name), &TEMPORARY_WORDS)
    })
}

pub fn may_be_unchanged_by_a_save(path: &Path) -> bool {
    has_word(&path.to_string_lossy().to_lowercase(), &RARELY_REWRITTEN_WORDS)
}

/// Returns the number of the save that a file or folder belongs to, if its own name has one.
pub fn save_number(path: &Path) -> Option<u64> {
    let name = file_name(path);
    let stem = name.split('.').next()?;
    let is_save = stem.bytes().all(|byte| byte.is_ascii_digit())
        || SAVE_WORDS.iter().any(|word| name.contains(word));
    // TensorFlow numbers the parts after the save's own number, as in `ckpt-5.data-0-of-1`.
    if !is_save || has_word(stem, &PART_WORDS) || has_word(&name, &["best"]) {
        return None;
    }
    // In Lightning's `epoch=0-step=200.ckpt`, only the step differs between saves of one epoch.
    let from_step = name.find("step").and_then(|start| first_number(&name[start..]));
    from_step.or_else(|| first_number(name.trim_end_matches(".h5")))
}

pub fn is_in_numbered_save(path: &Path) -> bool {
    path.ancestors().any(|ancestor| save_number(ancestor).is_some())
}

fn first_number(text: &str) -> Option<u64> {
    text.split(|c: char| !c.is_ascii_digit()).find(|digits| !digits.is_empty())?.parse().ok()
}

fn file_name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().to_lowercase()
}

fn has_extension(path: &Path, extensions: &[&str]) -> bool {
    path.extension().is_some_and(|found| extensions.iter().any(|known| found == *known))
}

fn has_word(text: &str, words: &[&str]) -> bool {
    text.split(|c: char| !c.is_ascii_alphabetic()).any(|word| words.contains(&word))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn saves_are_numbered_and_their_parts_are_not() {
        for (name, number) in [
            ("checkpoint-500", Some(500)),
            ("epoch=0-step=200.ckpt", Some(200)),
            ("ckpt-5.data-00000-of-00001", Some(5)),
            ("1200", Some(1200)),
            ("model-00002-of-00004.safetensors", None),
            ("rng_state_rank1.pth", None),
            ("best-epoch=3.ckpt", None),
            ("model.h5", None),
            ("version_1", None),
            ("last.ckpt", None),
        ] {
            assert_eq!(save_number(Path::new(name)), number, "{name}");
        }
    }

    #[test]
    fn logs_and_temporary_files_are_told_from_state() {
        for name in ["runs/a/events.out.tfevents.17.lab.1.0", "train.log", "v0/metrics.csv"] {
            assert!(is_log(Path::new(name)), "{name}");
        }
        for name in ["last.pt.tmp", "tmp-checkpoint-5/a", "5.orbax-checkpoint-tmp-1", "a.tmp.pt"] {
            assert!(is_temporary(Path::new(name)), "{name}");
        }
        for name in ["", "results.jsonl", "logits.pt", "temp_scaling.pt", "catalog.txt"] {
            assert!(!is_log(Path::new(name)) && !is_temporary(Path::new(name)), "{name}");
        }
    }
}
