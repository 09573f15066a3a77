//! What a cloud adapter may reach.
