//! The keys of `schedhost.toml`.
