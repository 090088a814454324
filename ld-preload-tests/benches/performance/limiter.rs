//! What a tenant is run under.

use std::str::FromStr;

use ld_preload_tests::{Tenant, TestMachine};

const MEMORY_MIB: &str = "1900";

#[derive(Clone)]
pub enum Limiter {
    Bare,
    Aliquot,
    Other { name: String, prefix: String },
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

    /// A new tenant with a memory cap that is never reached.
    pub fn tenant(&self, machine: &TestMachine, cores: u32) -> Tenant {
        match self {
            Self::Bare => machine.tenant(""),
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
