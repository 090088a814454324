//! The machine that the command runs on.

pub mod cards;
pub mod embedded;
pub mod exec;
pub mod files;
pub mod home;
pub mod preloadable;
pub mod process;
pub mod process_env;
pub mod runs;
