//! Tests the README and the docs, which it reads from their pages. CONTRIBUTING.md gives the rules
//! that a page must follow.

mod examples;
mod guides;
mod links;
mod page;
mod transcript;
mod walkthrough;
