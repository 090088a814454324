//! The limiters that the benchmark compares, and how to create a tenant under each.

use std::str::FromStr;

use ld_preload_tests::{Tenant, TestMachine};

const MEMORY_MIB: &str = "1900";

/// One column of the tables.
#[derive(Clone)]
pub enum Limiter {
    /// The simulated driver with no limiter.
    Bare,
    Aliquot,
    /// A limiter that was named on the command line, with the prefix that runs a command under it.
    Other {
        name: String,
        prefix: String,
    },
}

impl FromStr for Limiter {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parts =
            text.split_once('=').filter(|(name, prefix)| !name.contains(' ') && prefix.contains("{cores}"));
        let (name, prefix) =
            parts.ok_or("write a name, then a prefix with {cores}: 'other=env SHARE={cores}'")?;
        Ok(Self::Other { name: name.into(), prefix: prefix.into() })
    }
}

impl Limiter {
    pub fn name(&self) -> &str {
        match self {
            Self::Bare => "Bare driver",
            Self::Aliquot => "aliquot",
            Self::Other { name, .. } => name,
        }
    }

    /// Creates a tenant with a share of time, and with a memory cap that the benchmark never reaches.
    /// 100 cores stands for no cores share, as it does for other limiters.
    pub fn tenant(&self, machine: &TestMachine, cores: u32) -> Tenant {
        match self {
            Self::Bare => machine.tenant(""),
            Self::Aliquot if cores == 100 => machine.tenant(&format!("--memory {MEMORY_MIB}Mi")),
            Self::Aliquot => machine.tenant(&format!("--memory {MEMORY_MIB}Mi --cores {cores}")),
            Self::Other { prefix, .. } => {
                let dir = tempfile::tempdir_in(machine.scratch()).unwrap().keep();
                let prefix =
                    prefix.replace("{memory_mib}", MEMORY_MIB).replace("{cores}", &cores.to_string());
                let script = format!("{} \"$@\"", prefix.replace("{dir}", "\"$0\""));
                Tenant::of(machine.tenant("").command("sh").args(["-c", &script]).arg(dir))
            }
        }
    }
}
