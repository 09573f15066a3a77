//! Gives the tensors of checkpoints that were saved in different ways the same names.

use std::collections::BTreeMap;

use crate::checkpoint::WeightsFile;
use crate::error::{Error, Problem};

/// What `torch.compile` puts before the names inside the module that it wraps.
const COMPILED: &str = "_orig_mod.";
/// What DataParallel and DDP put before every name.
const PARALLEL: &str = "module.";

/// The checkpoints without wrapper prefixes, and with tied tensors named as in the first.
pub(crate) fn align<'a>(
    checkpoints: impl Iterator<Item = &'a WeightsFile>,
) -> Result<Vec<WeightsFile>, Error> {
    let uncompiled = checkpoints.map(|it| rename(it, uncompile)).collect::<Result<Vec<_>, _>>()?;
    // A model may have a child called `module`, so the prefixes that every file has are kept.
    let shared = uncompiled.iter().map(parallel_depth).min().unwrap_or(0);
    let unwrap = |checkpoint| {
        let prefix = (parallel_depth(checkpoint) - shared) * PARALLEL.len();
        rename(checkpoint, |name| name[prefix..].to_owned())
    };
    let mut aligned = uncompiled.iter().map(unwrap).collect::<Result<Vec<_>, _>>()?;
    if let [first, others @ ..] = aligned.as_mut_slice() {
        others.iter_mut().for_each(|other| follow_ties(other, first));
    }
    Ok(aligned)
}

fn uncompile(name: &str) -> String {
    name.split_inclusive('.').filter(|&part| part != COMPILED).collect()
}

/// How many times every name in the file, stored or alias, starts with `module.`.
fn parallel_depth(checkpoint: &WeightsFile) -> usize {
    let names = checkpoint.tensors.keys().chain(checkpoint.aliases().map(|(alias, _)| alias));
    let depth = |name: &String| name.split_inclusive('.').take_while(|&it| it == PARALLEL).count();
    names.map(depth).min().unwrap_or(0)
}

/// Renames the tensors and the aliases.
fn rename(original: &WeightsFile, new_name: impl Fn(&str) -> String) -> Result<WeightsFile, Error> {
    let mut tensors = BTreeMap::new();
    for (name, tensor) in &original.tensors {
        if let Some(other) = tensors.insert(new_name(name), tensor.clone()) {
            return Err(original.error(Problem::Collision(other.name, tensor.name.clone())));
        }
    }
    let mut renamed = original.clone();
    renamed.tensors = tensors;
    for (alias, _) in original.aliases() {
        renamed.metadata.remove(alias);
    }
    for (alias, kept) in original.aliases() {
        if let Some(other) = renamed.tensors.get(&new_name(alias)) {
            return Err(original.error(Problem::Collision(other.name.clone(), alias.clone())));
        }
        renamed.metadata.insert(new_name(alias), new_name(kept));
    }
    Ok(renamed)
}

/// Moves each tied tensor to the name under which `first` stores it.
fn follow_ties(checkpoint: &mut WeightsFile, first: &WeightsFile) {
    let own = checkpoint.aliases().map(|(alias, kept)| (kept.clone(), alias.clone()));
    let theirs = first.aliases().map(|(alias, kept)| (alias.clone(), kept.clone()));
    for (from, to) in Vec::from_iter(own.chain(theirs)) {
        let wanted = first.tensors.contains_key(&to) && !checkpoint.tensors.contains_key(&to);
        if wanted
            && !first.tensors.contains_key(&from)
            && let Some(tensor) = checkpoint.tensors.remove(&from)
        {
            checkpoint.tensors.insert(to, tensor);
        }
    }
}
