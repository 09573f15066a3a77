//! Turns messages into bytes and back.

use std::{fmt, marker::PhantomData};

use bytes::Bytes;
use serde::{
    Deserialize, Deserializer, Serialize,
    de::{self, SeqAccess, Visitor},
};

/// The most entries in a list that an agent sends. An entry takes more memory than bytes, so a
/// limit on a message's length is not enough.
pub(crate) const MAX_LIST_LENGTH: usize = 2_000_000;

/// The reason why a connection or a call cannot go on.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum ProtocolError {
    #[error("the connection was closed")]
    Closed,
    #[error("it sent more than the {0} bytes that were expected")]
    TooLong(u64),
    #[error("it broke the protocol: {0}")]
    Violation(&'static str),
}

pub fn encode(message: &impl Serialize) -> Bytes {
    postcard::to_allocvec(message).expect("plain data encodes into memory").into()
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
