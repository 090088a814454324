//! One module for each subcommand.

pub mod advise;
pub mod check;
pub mod demo;
pub mod docker;
pub mod doctor;
pub mod load;
pub mod run;
pub mod set;
pub mod simulator;
pub mod top;
pub mod trace;
