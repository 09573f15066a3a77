//! Keeps the models of a local-SGD job on the host, and averages its rounds.

mod cache;
mod files;
mod growth;
mod stream;

pub(crate) use cache::ModelCache;
pub(crate) use files::{Models, RoundResult};
pub(crate) use stream::{RoundStream, Seat};
