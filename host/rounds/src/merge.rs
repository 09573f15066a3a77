//! Merges matching weights files in one pass, each tensor by its own rule.

use std::collections::BTreeMap;

use crate::contribution::Contribution;
use crate::divergence::Measurements;
use crate::error::MergeError;
use crate::output::Output;
use crate::parallel;
use crate::tensor::{Chunk, MergeRule};
use crate::tensor_merge::{MergedPart, SideOutputs, TensorMerge};
use crate::weights_file::WeightsFile;

/// A further thread pays off for each this many elements.
const ELEMENTS_PER_THREAD: u64 = 1 << 20;

/// The unit of work: a chunk of a float tensor, or the whole of any other tensor.
type Part<'a> = (&'a TensorMerge<'a>, Option<Chunk>);

/// Fills `output`, which has the tensors of `layout`. Some input's weight must be above zero.
///
/// A tensor is merged from the inputs that have it. Returns measurements of the float tensors that
/// `base` has too.
pub(crate) fn merge(
    inputs: &[&Contribution],
    layout: &WeightsFile,
    base: Option<&WeightsFile>,
    output: &Output,
    side_outputs: &SideOutputs,
) -> Result<Measurements, MergeError> {
    let mut tensors = Vec::new();
    for (name, _) in layout.in_storage_order() {
        let base = base.and_then(|base| base.tensors.get(name));
        tensors.push(TensorMerge::new(name, inputs, base, output.tensor(name), side_outputs)?);
    }
    let mut parts: Vec<Part> = Vec::new();
    for merge in &tensors {
        match merge.layout().rule {
            MergeRule::Mean => {
                parts.extend(merge.layout().chunks().map(|chunk| (merge, Some(chunk))))
            }
            _ => parts.push((merge, None)),
        }
    }

    let elements: u64 = layout.tensors.values().map(|tensor| tensor.elements).sum();
    let threads = elements.div_ceil(ELEMENTS_PER_THREAD) as usize;
    // A lost vote does not end the pass, so that an input that holds NaN is found first and gets no
    // vote in the next pass.
    let merged = parallel::try_map(&parts, threads, |&(merge, chunk)| match chunk {
        Some(chunk) => merge.write_mean(chunk).map(Ok),
        None => Ok(merge.write_chosen_copy()),
    })?;

    let mut measurements = Measurements::new();
    let mut checksums = BTreeMap::<&str, crc32fast::Hasher>::new();
    for (&(merge, _), part) in parts.iter().zip(merged) {
        let MergedPart { measurement, checksum } = part?;
        if let Some(measurement) = measurement {
            measurements.entry(merge.name.into()).or_default().include(&measurement);
        }
        if let Some(checksum) = checksum {
            checksums.entry(merge.name).or_default().combine(&checksum);
        }
    }
    if let Some(update) = &side_outputs.update {
        let mut whole = crc32fast::Hasher::new();
        checksums.values().for_each(|checksum| whole.combine(checksum));
        update.finish(whole.finalize())?;
    }
    Ok(measurements)
}
