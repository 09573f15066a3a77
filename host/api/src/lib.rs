//! The requests and views of the daemon's API.
