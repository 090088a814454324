//! `aliquot docker`: gives a container the mounts that the webhook gives a pod.

use std::ffi::OsString;
use std::path::Path;
use std::process::Command;

use aliquot_share::Priority;
use aliquot_share::locations::*;
use anyhow::{Context, Result, bail, ensure};

use crate::commands::simulator;
use crate::flags::ShareOptions;
use crate::host::embedded;
use crate::host::exec;
use crate::host::home::Home;

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    share: ShareOptions,

    /// What you would type after `docker`, starting with `run` or `create`
    #[arg(required = true, trailing_var_arg = true)]
    arguments: Vec<OsString>,
}

pub fn run(options: Options) -> Result<()> {
    let mut words = options.arguments.iter().peekable();
    words.next_if(|word| *word == "docker");
    words.next_if(|word| *word == "container");
    let Some(verb) = words.next_if(|word| *word == "run" || *word == "create") else {
        bail!(
            "Docker's arguments must start with `run` or `create`: aliquot docker --memory 4Gi -- run IMAGE"
        );
    };

    let home = Home::open()?;
    let mut mounts = Vec::new();
    if let Some(share) = options.share.share(&options.arguments) {
        ensure!(
            !share.burst && share.priority == Priority::Normal,
            "--burst and --priority need `aliquot run`: a container shares no state with the others on its card"
        );
        let shim = home.shim()?;
        embedded::write_command(&shim)?;
        mounts.extend([
            bind(&shim, LIBRARY_DIR)? + ",readonly",
            bind(&shim.join(PRELOAD_FILE), PRELOAD_LIST)? + ",readonly",
            bind(&home.policy(share)?, POLICY_DIR)? + ",readonly",
            format!("type=tmpfs,target={LEDGER_DIR},tmpfs-mode=1777,tmpfs-size={LEDGER_DIR_BYTES}"),
        ]);
    }
    if let Some(dir) = options.share.simulate {
        mounts.push(bind(&simulator::chosen_machine(&home, dir)?, aliquot_simulator::DEFAULT_DIR)?);
        let driver = home.simulated_driver()?;
        for (library, _) in embedded::SIMULATED_DRIVER {
            for dir in simulator::SYSTEM_LIBRARY_DIRS {
                mounts.push(bind(&driver.join(library), &format!("{dir}/{library}"))? + ",readonly");
            }
        }
    }

    let mut command = Command::new("docker");
    command.arg(verb).args(mounts.iter().flat_map(|mount| ["--mount", mount])).args(words);
    Err(exec::become_command(command))
}

/// Docker reads a mount as a line of CSV, so a path is quoted to stay one field.
fn bind(source: &Path, target: &str) -> Result<String> {
    let source =
        source.to_str().with_context(|| format!("Docker cannot mount {source:?}, which is not UTF-8"))?;
    Ok(format!("type=bind,\"source={}\",target={target}", source.replace('"', "\"\"")))
}
