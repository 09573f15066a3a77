//! Copies tensors between files without changing them.

use std::collections::BTreeMap;
use std::path::Path;

use crate::error::Error;
use crate::output::Output;
use crate::tensor::StoredTensor;
use crate::weights_file::WeightsFile;

/// Writes the named tensors of `source` to `output`; a missing name is an error.
///
/// The metadata is kept, apart from the aliases of the tensors that are not selected.
pub fn select(source: &WeightsFile, names: &[String], output: &Path) -> Result<(), Error> {
    let tensors = names
        .iter()
        .map(|name| Ok((name.clone(), source.tensor(name)?.clone())))
        .collect::<Result<BTreeMap<_, _>, Error>>()?;
    let mut metadata = source.metadata.clone();
    for (alias, _) in
        source.aliases().filter(|(_, stored_name)| !tensors.contains_key(*stored_name))
    {
        metadata.remove(alias);
    }
    write(&tensors, &metadata, output)
}

/// Writes all the tensors and metadata of `parts` as one file.
///
/// For a tensor or a metadata key that is in two parts, the earlier one wins.
pub fn combine(parts: &[WeightsFile], output: &Path) -> Result<(), Error> {
    let mut tensors = BTreeMap::new();
    let mut metadata = BTreeMap::new();
    for part in parts.iter().rev() {
        tensors.extend(part.tensors.clone());
        metadata.extend(part.metadata.clone());
    }
    write(&tensors, &metadata, output)
}

fn write(
    tensors: &BTreeMap<String, StoredTensor>,
    metadata: &BTreeMap<String, String>,
    path: &Path,
) -> Result<(), Error> {
    let output = Output::create(path, metadata, tensors, |tensor| Some(tensor.dtype))?;
    for (name, tensor) in tensors {
        tensor.copy_to(output.tensor(name))?;
    }
    output.commit()
}
