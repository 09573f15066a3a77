//! Applies an update to the copy of the job's model.

use std::{
    collections::BTreeMap,
    io::{self, Read},
};

use schedhost_codec::{Codec, DIFFERENCES_ENTRY, ENCODINGS_KEY, Encoding, storage_order};

use super::{
    floats::{self, CHUNK_ELEMENTS},
    model::{Model, Tensor},
    stream::{TensorReader, mismatch},
};

/// Fails unless the model then has the update's checksum. The model is of no use after a failure.
pub fn apply(
    model: &mut Model,
    codec: Codec,
    mut update: TensorReader<impl Read>,
) -> io::Result<()> {
    let mut checksums = BTreeMap::<String, crc32fast::Hasher>::new();
    let mut expected = [0; size_of::<u32>()];
    let mut added = BTreeMap::new();
    while let Some(layout) = update.next_tensor() {
        if layout.name == DIFFERENCES_ENTRY {
            checksums.extend(apply_differences(model, codec, &mut update)?);
            update.read(&mut expected)?;
        } else {
            let name = layout.name.clone();
            let mut tensor = Tensor::default();
            tensor.read(layout, &mut update)?;
            checksums.entry(name.clone()).or_default().update(tensor.bytes());
            added.insert(name, tensor);
        }
    }
    model.tensors.extend(added);
    let mut whole = crc32fast::Hasher::new();
    checksums.values().for_each(|checksum| whole.combine(checksum));
    if whole.finalize().to_le_bytes() == expected { Ok(()) } else { Err(mismatch()) }
}

/// Returns each tensor's checksum, which is taken while its values are still in the cache.
fn apply_differences(
    model: &mut Model,
    codec: Codec,
    update: &mut TensorReader<impl Read>,
) -> io::Result<Vec<(String, crc32fast::Hasher)>> {
    let letters = update.metadata.remove(ENCODINGS_KEY).unwrap_or_default();
    if letters.len() != model.tensors.len() {
        return Err(mismatch());
    }
    let mut tensors = Vec::from_iter(&mut model.tensors);
    tensors.sort_by_key(|&(name, ref tensor)| storage_order(name, tensor.layout.dtype));
    let mut checksums = Vec::new();
    for ((name, tensor), letter) in tensors.into_iter().zip(letters.chars()) {
        let mut checksum = crc32fast::Hasher::new();
        match Encoding::from_letter(letter).ok_or_else(mismatch)? {
            Encoding::Unchanged => checksum.update(tensor.bytes()),
            Encoding::Whole => {
                update.read(tensor.bytes_mut())?;
                checksum.update(tensor.bytes());
            }
            Encoding::Packed => apply_packed(tensor, codec, update, &mut checksum)?,
        }
        checksums.push((name.clone(), checksum));
    }
    Ok(checksums)
}

fn apply_packed(
    tensor: &mut Tensor,
    codec: Codec,
    update: &mut TensorReader<impl Read>,
    checksum: &mut crc32fast::Hasher,
) -> io::Result<()> {
    let floats = floats::of(tensor.layout.dtype).ok_or_else(mismatch)?;
    let element_bytes = floats.chunk_bytes() / CHUNK_ELEMENTS;
    let mut packed = Vec::new();
    let mut difference = Vec::new();
    for values in tensor.bytes_mut().chunks_mut(floats.chunk_bytes()) {
        difference.resize(values.len() / element_bytes, 0.0);
        packed.resize(codec.packed_bytes(difference.len() as u64) as usize, 0);
        update.read(&mut packed)?;
        codec.unpack(&packed, &mut difference);
        floats.apply(values, &difference);
        checksum.update(values);
    }
    Ok(())
}
