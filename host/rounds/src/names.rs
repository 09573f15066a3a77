//! Gives the same names to the tensors of files that were saved in different ways.

use std::collections::BTreeMap;

use crate::error::{Error, Problem};
use crate::weights_file::WeightsFile;

/// The prefix that `torch.compile` puts before the names inside the module that it wraps.
const COMPILED_PREFIX: &str = "_orig_mod.";
/// The prefix that DataParallel and DDP put before every name.
const PARALLEL_PREFIX: &str = "module.";

/// Returns the files without wrapper prefixes, and with tied tensors named as in the first file.
pub(crate) fn align<'a>(
    files: impl Iterator<Item = &'a WeightsFile>,
) -> Result<Vec<WeightsFile>, Error> {
    let uncompiled =
        files.map(|file| rename(file, strip_compiled_prefix)).collect::<Result<Vec<_>, _>>()?;
    // A model may have a child called `module`, so the prefixes that every file has are kept.
    let shared = uncompiled.iter().map(parallel_depth).min().unwrap_or(0);
    let unwrap = |file| {
        let prefix = (parallel_depth(file) - shared) * PARALLEL_PREFIX.len();
        rename(file, |name| name[prefix..].to_owned())
    };
    let mut aligned = uncompiled.iter().map(unwrap).collect::<Result<Vec<_>, _>>()?;
    if let [first, others @ ..] = aligned.as_mut_slice() {
        for other in others {
            align_tied_tensors(other, first);
        }
    }
    Ok(aligned)
}

fn strip_compiled_prefix(name: &str) -> String {
    name.split_inclusive('.').filter(|&part| part != COMPILED_PREFIX).collect()
}

/// Returns how many leading `module.` prefixes all names in the file have, including aliases.
fn parallel_depth(file: &WeightsFile) -> usize {
    let names = file.tensors.keys().chain(file.aliases().map(|(alias, _)| alias));
    let depth = |name: &String| {
        name.split_inclusive('.').take_while(|&part| part == PARALLEL_PREFIX).count()
    };
    names.map(depth).min().unwrap_or(0)
}

/// Renames the tensors and the aliases.
fn rename(original: &WeightsFile, new_name: impl Fn(&str) -> String) -> Result<WeightsFile, Error> {
    let mut tensors = BTreeMap::new();
    for (name, tensor) in &original.tensors {
        let replaced = tensors.insert(new_name(name), tensor.clone());
        if let Some(other) = replaced {
            return Err(original.error(Problem::Collision(other.name, tensor.name.clone())));
        }
    }
    let mut renamed = original.clone();
    renamed.tensors = tensors;
    for (alias, _) in original.aliases() {
        renamed.metadata.remove(alias);
    }
    for (alias, stored_name) in original.aliases() {
        if let Some(other) = renamed.tensors.get(&new_name(alias)) {
            return Err(original.error(Problem::Collision(other.name.clone(), alias.clone())));
        }
        renamed.metadata.insert(new_name(alias), new_name(stored_name));
    }
    Ok(renamed)
}

/// Moves each tied tensor to the name under which `first` stores it.
fn align_tied_tensors(file: &mut WeightsFile, first: &WeightsFile) {
    let own = file.aliases().map(|(alias, stored_name)| (stored_name.clone(), alias.clone()));
    let theirs = first.aliases().map(|(alias, stored_name)| (alias.clone(), stored_name.clone()));
    for (from, to) in Vec::from_iter(own.chain(theirs)) {
        let wanted = first.tensors.contains_key(&to) && !file.tensors.contains_key(&to);
        if !wanted || first.tensors.contains_key(&from) {
            continue;
        }
        if let Some(tensor) = file.tensors.remove(&from) {
            file.tensors.insert(to, tensor);
        }
    }
}
