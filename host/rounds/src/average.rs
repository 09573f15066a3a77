//! Averages weights files outside any job, for the `average` command.

use std::path::Path;

use crate::contribution::Contribution;
use crate::error::{Error, MergeError, Problem};
use crate::merge::merge;
use crate::names;
use crate::output::Output;
use crate::tensor_merge::SideOutputs;

/// Writes the weighted average of `inputs`. Any bad input is an error, and nothing is written.
///
/// Tensors are matched by name, after removing `_orig_mod.` and any leading `module.` that only
/// some of the files have. The output has those names and the metadata of the first input.
///
/// | Tensor | Result |
/// |---|---|
/// | Float | The weighted mean. NaN is an error, as is an infinity that not all inputs have. |
/// | Integer with one element | The maximum over the inputs with a weight above zero. |
/// | Other integer, boolean, complex or 8-bit float | Must be equal in all inputs. |
pub fn average(inputs: &[Contribution], output: &Path) -> Result<(), Error> {
    inputs.iter().try_for_each(Contribution::check_weight)?;
    if inputs.iter().all(|input| input.weight == 0.0) {
        return Err(Problem::NothingToAverage.at(output));
    }
    let aligned: Vec<_> = names::align(inputs.iter().map(|input| &input.checkpoint))?
        .into_iter()
        .zip(inputs)
        .map(|(checkpoint, input)| Contribution { checkpoint, weight: input.weight })
        .collect();
    let first = &aligned[0].checkpoint;
    aligned.iter().try_for_each(|input| input.checkpoint.check_matches(first))?;

    let output = Output::like(first, output)?;
    match merge(&Vec::from_iter(&aligned), first, None, &output, &SideOutputs::default()) {
        Ok(_) => output.commit(),
        Err(MergeError::Refused(mut refused)) => Err(refused.swap_remove(0).1),
        Err(MergeError::Failed(error)) => Err(error),
    }
}
