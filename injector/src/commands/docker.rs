//! `aliquot docker` makes a Docker container one tenant.
//!
//! It adds `--mount` flags for the shim, the preload list, the policy and the ledger's folder, which are the same
//! mounts that the webhook gives a pod, and then replaces itself with `docker`.

use std::ffi::OsString;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::Command;

use aliquot_share::locations::{
    LEDGER_DIR, LEDGER_DIR_BYTES, LIBRARY_DIR, POLICY_DIR, PRELOAD_FILE, PRELOAD_LIST, TRACE_VARIABLE,
};
use aliquot_share::{Priority, Share};
use anyhow::{Context, Result, bail, ensure};

use crate::flags::ShareFlags;
use crate::host::home::Home;
use crate::host::{embedded, exec, simulation};

/// A container finds the host's trace file here. Docker can add a file to `/dev` even if the root is read-only.
const TRACE_IN_CONTAINER: &str = "/dev/aliquot-trace";

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    share: ShareFlags,

    /// What you would type after `docker`, starting with `run` or `create`
    #[arg(required = true, trailing_var_arg = true)]
    arguments: Vec<OsString>,
}

/// Becomes `docker`, and so returns only if that fails.
pub fn run(options: Options) -> Result<()> {
    options.share.refuse_detached_values(&options.arguments)?;
    // A whole command may have been pasted, such as `docker container run IMAGE`.
    let mut words = options.arguments.iter().peekable();
    words.next_if(|word| *word == "docker");
    words.next_if(|word| *word == "container");
    let Some(verb) = words.next_if(|word| *word == "run" || *word == "create") else {
        bail!(
            "Docker's arguments must start with `run` or `create`: aliquot docker --memory 4Gi -- run IMAGE"
        );
    };

    let home = Home::open()?;
    let mut command = Command::new("docker");
    command.arg(verb);
    let mut mounts = Vec::new();
    if let Some(share) = options.share.share(&options.arguments) {
        mounts.extend(share_mounts(&home, share)?);
        if let Some(mount) = trace_mount() {
            mounts.push(mount);
            command.args(["--env", &format!("{TRACE_VARIABLE}={TRACE_IN_CONTAINER}")]);
        }
    }
    if let Some(dir) = options.share.simulate {
        mounts.extend(simulator_mounts(&home, dir)?);
    }

    command.args(mounts.iter().flat_map(|mount| ["--mount", mount])).args(words);
    Err(exec::replace_this_process(command))
}

/// Returns the mounts that hold a container to `share`.
fn share_mounts(home: &Home, share: Share) -> Result<[String; 4]> {
    ensure!(
        !share.burst && share.priority == Priority::Normal,
        "--burst and --priority need `aliquot run`: a Docker container cannot see the other tenants of its card"
    );
    let shim = home.shim_dir()?;
    embedded::write_command(&shim)?;
    Ok([
        bind_read_only(&shim, LIBRARY_DIR)?,
        bind_read_only(&shim.join(PRELOAD_FILE), PRELOAD_LIST)?,
        bind_read_only(&home.write_policy(share)?, POLICY_DIR)?,
        format!("type=tmpfs,target={LEDGER_DIR},tmpfs-mode=1777,tmpfs-size={LEDGER_DIR_BYTES}"),
    ])
}

/// Returns a mount for the file that `ALIQUOT_TRACE` names, if it names one. Docker mounts only what exists, so
/// a missing file is created. As under `aliquot run`, a trace that cannot be written costs only a warning.
fn trace_mount() -> Option<String> {
    let path = std::path::absolute(std::env::var_os(TRACE_VARIABLE)?).ok()?;
    let mount = || {
        if !path.is_file() {
            File::create_new(&path)?;
        }
        bind(&path, TRACE_IN_CONTAINER)
    };
    mount().inspect_err(|error| eprintln!("aliquot: cannot write the trace {}: {error}", path.display())).ok()
}

/// Returns the mounts that give a container the simulated driver and a simulated machine.
fn simulator_mounts(home: &Home, named_machine: Option<PathBuf>) -> Result<Vec<String>> {
    let machine = simulation::choose_machine(home, named_machine)?;
    let mut mounts = vec![bind(&machine, aliquot_simulator::DEFAULT_DIR)?];
    let driver = home.simulated_driver_dir()?;
    for (library, target) in simulation::container_libraries() {
        mounts.push(bind_read_only(&driver.join(library), &target)?);
    }
    Ok(mounts)
}

/// Returns the value of a `--mount` flag. Docker parses it as a line of CSV, so the source is quoted in case it
/// has a comma.
fn bind(source: &Path, target: &str) -> Result<String> {
    let source =
        source.to_str().with_context(|| format!("Docker cannot mount {source:?}, which is not UTF-8"))?;
    Ok(format!("type=bind,\"source={}\",target={target}", source.replace('"', "\"\"")))
}

fn bind_read_only(source: &Path, target: &str) -> Result<String> {
    Ok(bind(source, target)? + ",readonly")
}
