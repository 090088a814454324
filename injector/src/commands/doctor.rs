//! `aliquot doctor`: whether a limit is in force for a process, and if not, why.

use std::io::{self, Write};
use std::path::Path;

use aliquot_share::locations::*;
use aliquot_share::policy::Policy;
use aliquot_share::{Bytes, Percent, Priority, Share, usage};
use anyhow::{Context, Result, ensure};

use crate::host::cards::Cards;
use crate::host::home::Home;
use crate::host::preloadable;
use crate::host::process::Process;
use crate::host::process_env::Surroundings;
use crate::host::runs::Register;
use crate::output;

const CUDA_LIBRARY: &str = "libcuda.so.1";
const CUDA_NOT_PERMITTED: u32 = 800;

#[derive(clap::Args)]
pub struct Options {
    /// Examine a running process, which may be in a container [default: a program started from here]
    #[arg(long)]
    pid: Option<u32>,
}

enum Finding {
    Fine(String),
    Note(String),
    Fault(String),
}

use Finding::*;

/// Says whether a limit is in force.
pub fn run(options: Options) -> Result<bool> {
    let process = options.pid.map_or(Process::this(), Process);
    ensure!(options.pid.is_none() || process.file("").exists(), "there is no process {}", process.0);
    let unreadable = || format!("cannot examine process {}, which takes its user or root", process.0);
    let around = Surroundings::of(process).with_context(unreadable)?;
    let is_loaded = process.has_loaded(LIBRARY_FILE).with_context(unreadable)?;

    let mut findings = Vec::new();
    let has_limit = share(&around, &mut findings);
    if has_limit {
        findings.extend([("library", library(&around, is_loaded)), ("ledger", ledger(&around))]);
        findings.extend(options.pid.is_none().then(|| ("driver", cuda())));
    } else if options.pid.is_none() {
        findings.extend([("driver", driver()), ("folder", home())]);
    }

    let mut out = io::stdout().lock();
    for (subject, finding) in &findings {
        let (mark, text) = match finding {
            Fine(text) => ("ok", text),
            Note(text) => ("note", text),
            Fault(text) => ("FAIL", text),
        };
        writeln!(out, "{mark:<5} {subject:<8} {}", output::harmless(text))?;
    }
    let is_in_force = has_limit && !findings.iter().any(|(_, finding)| matches!(finding, Fault(_)));
    let verdict = match (has_limit, is_in_force) {
        (_, true) => "A limit is in force.",
        (true, _) => "A share is set, but it is not working: see FAIL above.",
        _ => {
            "No limit is in force. Use `aliquot run` or `aliquot docker`, or give the pod an aliquot.dev/memory annotation."
        }
    };
    writeln!(out, "\n{verdict}")?;
    Ok(is_in_force)
}

/// Says whether anything asks for a limit.
fn share(around: &Surroundings, findings: &mut Vec<(&str, Finding)>) -> bool {
    let has_board =
        around.variable(BOARD_VARIABLE).is_some() || around.process.reach(BOARD_DIR.as_ref()).is_dir();
    let limits = |share: Share| share.memory.is_some() || share.cores.is_some_and(|it| it.0 < Percent::ALL);
    let mut has_limit = false;
    for path in around.policies() {
        let shown = path.display();
        let Policy { share, cards } = match Policy::read(&around.process.reach(&path)) {
            Ok(policy) => policy,
            Err(error) => {
                findings
                    .push(("share", Fault(format!("cannot read {shown}, so CUDA will not start: {error}"))));
                has_limit = true;
                continue;
            }
        };
        findings.push(("share", Fine(format!("{}, from {shown}", output::share(share)))));
        findings.extend(
            cards.iter().flatten().map(|(card, cap)| ("share", Fine(format!("memory {cap} on {card}")))),
        );
        if !has_board && (share.burst || share.priority != Priority::Normal) {
            findings.push((
                "board",
                Note(format!("there is no {BOARD_DIR}, so burst and priority have no effect")),
            ));
        }
        has_limit |= cards.is_some() || limits(share);
        has_limit |= has_board && share.priority == Priority::Low;
    }
    match around.variables() {
        Ok(variables) => {
            for share in variables.on_card(None).into_iter().filter(|share| *share != Share::default()) {
                has_limit |= limits(share);
                findings.push(("share", Fine(format!("{}, from variables", output::share(share)))));
            }
        }
        Err(error) => {
            has_limit = true;
            findings.push(("share", Fault(format!("CUDA will not start: {error}"))));
        }
    }
    if findings.is_empty() {
        findings.push(("share", Note(without_policy(around))));
    }
    has_limit
}

fn without_policy(around: &Surroundings) -> String {
    let runs = Home::open().and_then(|home| Register::of(&home)).map(|it| it.living()).unwrap_or_default();
    let lineage = Vec::from_iter(around.process.lineage());
    match runs.iter().find(|run| run.root().is_some_and(|root| lineage.contains(&root))) {
        Some(run) => format!(
            "it was started under {}, but has lost {POLICY_VARIABLE}, as with `env -i` or `sudo`",
            run.name
        ),
        None => format!("there is no {POLICY_DIR}/{POLICY_FILE}, and {POLICY_VARIABLE} is not set"),
    }
}

fn library(around: &Surroundings, is_loaded: bool) -> Finding {
    if is_loaded {
        return Fine(format!("{LIBRARY_FILE} is loaded"));
    }
    let reach = |path: &str| around.process.reach(Path::new(path));
    let list = std::fs::read_to_string(reach(PRELOAD_LIST)).unwrap_or_default();
    let variable = around.variable("LD_PRELOAD").unwrap_or_default().to_string_lossy();
    let mut entries = [&*list, &variable].into_iter().flat_map(|text| text.split([':', ' ', '\t', '\n']));
    let obstacle = preloadable::obstacle(around.process.file("exe").as_os_str());
    let cause = match (entries.find(|entry| entry.ends_with(LIBRARY_FILE)), obstacle) {
        (_, Some((_, cause))) => format!("the program {cause}"),
        _ if around.process.has_loaded("ld-musl").unwrap_or(false) => {
            "the program uses musl, and not glibc".into()
        }
        (None, _) if around.is_container => format!("{PRELOAD_LIST} is missing or does not name it"),
        (None, _) => "LD_PRELOAD does not name it; add to that variable, and do not replace it".into(),
        (Some(entry), _) if entry.contains('/') && !reach(entry).exists() => {
            format!("{entry} does not exist")
        }
        (Some(entry), _) => format!("the loader refused {entry}; it may be unreadable, or on a noexec mount"),
    };
    Fault(format!("{LIBRARY_FILE} is not loaded, so nothing is limited: {cause}"))
}

fn ledger(around: &Surroundings) -> Finding {
    let Some(path) = around.any_ledger() else {
        return Fault(format!("{LEDGER_VARIABLE} is not set, so CUDA will not start"));
    };
    let reached = around.process.reach(&path);
    if !reached.parent().is_some_and(Path::is_dir) {
        return Fault(format!("the folder of {} does not exist, so CUDA will not start", path.display()));
    }
    match usage::read(&reached) {
        Err(error) => Fault(error.to_string()),
        Ok(usage::Usage { cards }) => {
            let held = Bytes(cards.iter().fold(0, |sum: u64, card| sum.saturating_add(card.held.0)));
            let refused = cards.iter().fold(0, |sum: u64, card| sum.saturating_add(card.refused));
            let throttled =
                output::span(cards.iter().fold(0.0, |sum, card| sum + card.throttled.as_secs_f64()));
            let refused = output::counted(refused as usize, "request");
            Fine(format!("{} held, {refused} refused, {throttled} throttled", output::size(held)))
        }
    }
}

/// Starts CUDA as a program would, but takes no memory.
fn cuda() -> Finding {
    let sizes = || -> Result<Result<Vec<String>, u32>, libloading::Error> {
        // SAFETY: this is NVIDIA's library, and these are its signatures.
        unsafe {
            // The shim keeps addresses in it.
            let cuda = std::mem::ManuallyDrop::new(libloading::Library::new(CUDA_LIBRARY)?);
            let start = cuda.get::<unsafe extern "C" fn(u32) -> u32>(b"cuInit")?;
            let total = cuda.get::<unsafe extern "C" fn(&mut u64, i32) -> u32>(b"cuDeviceTotalMem_v2")?;
            let size = |device| {
                let mut bytes = 0;
                (total(&mut bytes, device) == 0).then(|| output::size(Bytes(bytes)))
            };
            Ok(match start(0) {
                0 => Ok((0..).map_while(size).collect()),
                status => Err(status),
            })
        }
    };
    match sizes() {
        Ok(Ok(sizes)) if sizes.is_empty() => Fault("CUDA starts, but gives the size of no card".into()),
        Ok(Ok(sizes)) => Fine(format!(
            "CUDA starts, and shows {} of {}",
            output::counted(sizes.len(), "card"),
            sizes.join(", ")
        )),
        Ok(Err(CUDA_NOT_PERMITTED)) => {
            Fault("CUDA is refused, for the reason that is on standard error".into())
        }
        Ok(Err(status)) => {
            Fault(format!("CUDA does not start: cuInit answers {status}, and 100 means no card"))
        }
        Err(_) => Fault(format!("{CUDA_LIBRARY} is missing, so there is no card to limit")),
    }
}

fn driver() -> Finding {
    match Cards::open(None).and_then(|cards| cards.read()) {
        Ok(cards) if cards.is_empty() => Fault("no card answers".into()),
        Ok(cards) => {
            let describe = |card: &crate::host::cards::Card| {
                format!("{} of {}", card.status.model, output::size(card.status.total))
            };
            Fine(Vec::from_iter(cards.iter().map(describe)).join(", "))
        }
        Err(error) => Fault(format!("{error}; `aliquot run --simulate` needs none")),
    }
}

fn home() -> Finding {
    let runs = Home::open().and_then(|home| Ok((home.shim()?, Register::of(&home)?.living())));
    match runs {
        Ok((dir, runs)) if runs.is_empty() => Fine(format!("`aliquot run` can use {}", dir.display())),
        Ok((_, runs)) => {
            let runs = Vec::from_iter(runs.iter().map(|run| format!("{} (--pid {})", run.name, run.pid)));
            Fine(format!("your runs are {}", runs.join(", ")))
        }
        Err(error) => Fault(format!("{error:#}")),
    }
}
