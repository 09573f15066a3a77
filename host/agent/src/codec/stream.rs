//! Reads tensors in the safetensors format from start to end, and writes files over old ones.

use std::{
    collections::{BTreeMap, VecDeque},
    fs::File,
    io::{self, BufReader, BufWriter, ErrorKind, Read, Seek, Write},
    path::Path,
};

use safetensors::tensor::Metadata;
use schedhost_codec::{LENGTH_BYTES, TensorLayout, storage_order};

/// With a buffer, several small tensors are read or written in one system call.
pub const BUFFER_BYTES: usize = 1 << 16;

pub struct TensorReader<R> {
    input: R,
    pub metadata: BTreeMap<String, String>,
    /// The tensors that have not been read yet, in the order in which they come.
    remaining: VecDeque<TensorLayout>,
}

impl<R: Read> TensorReader<R> {
    pub fn new(mut input: R) -> io::Result<Self> {
        let mut length = [0; LENGTH_BYTES];
        input.read_exact(&mut length)?;
        let mut json = Vec::new();
        (&mut input).take(u64::from_le_bytes(length)).read_to_end(&mut json)?;
        let header: Metadata = serde_json::from_slice(&json)?;
        let mut tensors = Vec::from_iter(header.tensors());
        // Empty tensors may have equal offsets, so the order among those is settled first.
        tensors.sort_by(|a, b| storage_order(&a.0, a.1.dtype).cmp(&storage_order(&b.0, b.1.dtype)));
        tensors.sort_by_key(|(_, info)| info.data_offsets);
        let remaining = tensors.into_iter().map(|(name, info)| TensorLayout {
            name,
            dtype: info.dtype,
            shape: info.shape.clone(),
        });
        let metadata = header.metadata().clone().into_iter().flatten().collect();
        Ok(Self { input, metadata, remaining: remaining.collect() })
    }

    /// Moves on to the next tensor. The caller must have read all the bytes of the last one.
    pub fn next_tensor(&mut self) -> Option<TensorLayout> {
        self.remaining.pop_front()
    }

    pub fn read(&mut self, bytes: &mut [u8]) -> io::Result<()> {
        self.input.read_exact(bytes)
    }
}

pub fn open(path: &Path) -> io::Result<TensorReader<impl Read>> {
    TensorReader::new(BufReader::with_capacity(BUFFER_BYTES, File::open(path)?))
}

/// Writes a file over the last one of its name, which is far quicker than taking new blocks.
pub fn overwrite(
    path: &Path,
    write: impl FnOnce(&mut BufWriter<&File>) -> io::Result<()>,
) -> io::Result<()> {
    let file = File::options().write(true).create(true).truncate(false).open(path)?;
    let mut output = BufWriter::with_capacity(BUFFER_BYTES, &file);
    write(&mut output)?;
    output.flush()?;
    file.set_len(output.stream_position()?)
}

pub fn is_closed(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::BrokenPipe | ErrorKind::ConnectionReset)
}

pub fn mismatch() -> io::Error {
    io::Error::other("the tensors are not those of the job's model")
}
