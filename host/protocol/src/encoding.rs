//! Turns messages into bytes and back.

use std::{fmt, marker::PhantomData};

use bytes::Bytes;
use postcard::ser_flavors::Size;
use serde::{
    Deserialize, Deserializer, Serialize,
    de::{self, SeqAccess, Visitor},
};

use crate::{Buffer, ProtocolError};

/// The most entries in a list that an agent sends. An entry takes more memory than bytes, so a
/// limit on a message's length is not enough.
pub(crate) const MAX_LIST_LENGTH: usize = 2_000_000;

pub fn encode(message: &impl Serialize) -> Bytes {
    let failure = "plain data encodes into memory";
    let size = postcard::serialize_with_flavor(message, Size::default()).expect(failure);
    let mut buffer = Buffer::with_capacity(size);
    postcard::to_io(message, &mut *buffer).expect(failure);
    buffer.into()
}

pub fn decode<'a, T: Deserialize<'a>>(bytes: &'a [u8]) -> Result<T, ProtocolError> {
    postcard::from_bytes(bytes).map_err(|_| ProtocolError::Violation("a message is malformed"))
}

/// Deserializes a list of at most [`MAX_LIST_LENGTH`] entries.
pub(crate) fn bounded_list<'de, D: Deserializer<'de>, T: Deserialize<'de>>(
    deserializer: D,
) -> Result<Vec<T>, D::Error> {
    deserializer.deserialize_seq(BoundedList(PhantomData))
}

struct BoundedList<T>(PhantomData<T>);

impl<'de, T: Deserialize<'de>> Visitor<'de> for BoundedList<T> {
    type Value = Vec<T>;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "at most {MAX_LIST_LENGTH} entries")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut entries: A) -> Result<Vec<T>, A::Error> {
        let mut list = Vec::new();
        while let Some(entry) = entries.next_element()? {
            if list.len() == MAX_LIST_LENGTH {
                return Err(de::Error::invalid_length(list.len() + 1, &self));
            }
            list.push(entry);
        }
        Ok(list)
    }
}
