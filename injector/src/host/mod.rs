//! Everything that the subcommands read from or do to the machine that they run on: files, processes, cards, the
//! user's runs, and the simulated machine that can stand in for the cards.
//!
//! Nothing here parses flags or knows which subcommand is calling.

pub mod cards;
pub mod embedded;
pub mod exec;
pub mod files;
pub mod home;
pub mod preload;
pub mod process;
pub mod runs;
pub mod simulation;
pub mod tenants;
