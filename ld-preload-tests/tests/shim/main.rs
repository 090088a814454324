//! The built `aliquot`, its shim and the simulator, tested through real programs.

mod advise;
mod bystanders;
mod check;
mod command;
mod compute;
mod counters;
mod damage;
mod doctor;
mod frameworks;
mod hami;
mod kinds;
mod loaders;
mod machine;
mod memory;
mod neighbours;
mod nvidia_clients;
mod partitions;
mod policies;
mod processes;
mod random;
mod resize;
mod serving;
mod simulator;
mod top;
mod view;
