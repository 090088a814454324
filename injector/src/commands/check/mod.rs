//! `aliquot check`: proves on one card that the limits hold, judged from outside the shim.
//!
//! Each area is a file with one `check` function that adds rows to the report.

mod bench;
mod burst;
mod compute;
mod driver;
mod memory;
mod overhead;
mod priority;
mod report;
mod view;

use std::path::PathBuf;

use aliquot_simulator::CardIdentity;
use anyhow::{Context, Result, anyhow, ensure};
use bench::Bench;
use clap::ValueEnum;
use nvml_wrapper::{Device, Nvml};
use report::{Area, Report, Subject};

use crate::commands::run;
use crate::host::cards;

#[derive(clap::Args)]
pub struct Options {
    /// The card, by its index or UUID in `nvidia-smi -L` [default: the first in CUDA_VISIBLE_DEVICES, or 0]
    #[arg(long)]
    card: Option<String>,

    /// Check only these areas
    #[arg(long, value_name = "AREA,...", value_delimiter = ',', ignore_case = true)]
    only: Vec<Area>,

    /// How many points a compute share may be off. The allowances for burst and priority grow with it
    #[arg(long, value_name = "POINTS", default_value_t = 5, value_parser = clap::value_parser!(u8).range(1..=50))]
    tolerance: u8,

    /// Give the tenants no shares, to see every limit fail
    #[arg(long)]
    without_limits: bool,

    /// Print JSON
    #[arg(long)]
    json: bool,

    /// Check a simulated card, or the simulated machine in DIR
    #[arg(long, value_name = "DIR", require_equals = true)]
    simulate: Option<Option<PathBuf>>,
}

/// Says whether the card passed.
pub fn run(options: Options) -> Result<bool> {
    ensure!(
        !crate::host::process::is_shim_loaded(),
        "the check judges from outside, so it cannot run inside a share"
    );
    run::restart_on_simulator(options.simulate.clone())?;

    let nvml = cards::nvml().map_err(|error| anyhow!("{error}; `aliquot check --simulate` needs none"))?;
    let device = match (&options.card, std::env::var("CUDA_VISIBLE_DEVICES")) {
        (Some(card), _) => find_card(&nvml, "--card", card),
        (None, Ok(visible)) => {
            find_card(&nvml, "CUDA_VISIBLE_DEVICES", visible.split(',').next().unwrap_or_default())
        }
        (None, Err(_)) => find_card(&nvml, "card", "0"),
    }?;
    let (card, driver) = (device.name()?, nvml.sys_driver_version()?);
    let bench = Bench::new(device, !options.without_limits).context("cannot start on the card")?;

    let simulated = card.starts_with(CardIdentity::MODEL_PREFIX);
    let subject = Subject {
        aliquot: env!("CARGO_PKG_VERSION"),
        card,
        uuid: bench.uuid.clone(),
        driver,
        simulated,
        without_limits: options.without_limits,
        cards: nvml.device_count()?,
    };
    let mut report = Report::begin(subject, options.json)?;
    for &area in
        Area::value_variants().iter().filter(|area| options.only.is_empty() || options.only.contains(area))
    {
        report.area = area;
        match area {
            Area::Memory => memory::check(&bench, &mut report),
            Area::View => view::check(&bench, &mut report),
            Area::Compute => compute::check(&bench, &mut report, options.tolerance),
            Area::Burst => burst::check(&bench, &mut report, options.tolerance),
            Area::Priority => priority::check(&bench, &mut report, options.tolerance),
            Area::Overhead => overhead::check(&bench, &mut report),
            Area::Driver => driver::check(&bench, &mut report),
        }?;
    }
    report.finish()
}

fn find_card<'a>(nvml: &'a Nvml, source: &str, name: &str) -> Result<Device<'a>> {
    let name = name.trim();
    let count = nvml.device_count()?;
    let digits = |uuid: &str| uuid.to_lowercase().trim_start_matches("gpu-").to_owned();
    let has_uuid = |device: &Device| {
        device.uuid().is_ok_and(|uuid| !digits(name).is_empty() && digits(&uuid).starts_with(&digits(name)))
    };
    let found = match name.parse() {
        Ok(index) => nvml.device_by_index(index).ok(),
        Err(_) => (0..count).filter_map(|index| nvml.device_by_index(index).ok()).find(has_uuid),
    };
    found.with_context(|| {
        format!(
            "{source} {name:?} is not one of the {count} card(s); give an index or a UUID from `nvidia-smi -L`"
        )
    })
}
