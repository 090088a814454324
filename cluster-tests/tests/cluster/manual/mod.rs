//! Tests that keep the manual true.
//!
//! `pages`, `reference`, `troubleshooting` and `tutorials` hold the tests. The other modules support them:
//! `markdown` reads a page, `source` reads the product's code, and `terminal` runs a page's commands.

mod markdown;
mod pages;
mod reference;
mod source;
mod terminal;
mod troubleshooting;
mod tutorials;
