//! The flags of `aliquot simulator create` that say how a card spends its time, and how NVML reports that time.

use aliquot_simulator::{Pids, Settings};

#[derive(clap::Args)]
#[group(skip)]
#[command(next_help_heading = "Time (the defaults are an H200's)")]
pub struct Options {
    /// How long a context runs before the next one with work has its turn
    #[arg(long, value_name = "US", default_value_t = Settings::default().time_slice_us)]
    slice_us: u64,
    /// How long the card takes to go from one context to another
    #[arg(long, value_name = "US", default_value_t = Settings::default().switch_us)]
    switch_us: u64,
    /// The card time that each kernel takes beyond its own length
    #[arg(long, value_name = "NS", default_value_t = Settings::default().kernel_gap_ns)]
    kernel_gap_ns: u64,
    /// How long a launch takes to reach the card when its context has nothing queued
    #[arg(long, value_name = "NS", default_value_t = Settings::default().launch_latency_ns)]
    launch_latency_ns: u64,
    /// The card time that a timed event takes
    #[arg(long, value_name = "NS", default_value_t = Settings::default().event_ns)]
    event_ns: u64,
    /// Record an event on an idle stream at once, without waiting for its context's time slice
    #[arg(long)]
    immediate_events: bool,
    /// Make launches and event calls take no time on the host
    #[arg(long)]
    no_host_costs: bool,
    /// How many launches a context can have queued before the next one blocks
    #[arg(long, value_name = "COUNT", default_value_t = Settings::default().queue_depth)]
    queue_depth: usize,
    /// How NVML's utilisation samples divide the card's time between processes
    #[arg(long, value_name = "KIND", default_value = "one", ignore_case = true)]
    samples: Samples,
    /// The same as --samples none
    #[arg(long, conflicts_with = "samples")]
    no_process_samples: bool,
    /// The period of NVML's utilisation samples
    #[arg(long, value_name = "MS", default_value_t = Settings::default().sample_period_ms)]
    sample_period_ms: u64,
    /// How long after the end of its period a sample becomes visible
    #[arg(long, value_name = "MS", default_value_t = Settings::default().sample_lag_ms)]
    sample_lag_ms: u64,
    /// Make a process's sample its average since the caller's timestamp, as it is by default
    #[arg(long)]
    averaged_samples: bool,
    /// Make a process's sample its latest period
    #[arg(long, conflicts_with = "averaged_samples")]
    latest_samples: bool,
    /// How long NVML takes to return samples. Allocations and frees wait meanwhile
    #[arg(long, value_name = "US", default_value_t = Settings::default().sample_call_us)]
    sample_call_us: u64,
    /// How long NVML takes to list processes
    #[arg(long, value_name = "US", default_value_t = Settings::default().list_call_us)]
    list_call_us: u64,
    /// Which PIDs NVML reports in a container
    #[arg(long, value_name = "KIND", default_value = "translated", ignore_case = true)]
    pids: PidKind,
    /// The same as --pids host
    #[arg(long, conflicts_with = "pids")]
    host_pids: bool,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Samples {
    /// Each period names one process, and gives it the whole card's busy time
    One,
    /// Each process has its own busy time
    True,
    /// NVML has no samples for single processes
    None,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum PidKind {
    /// The container's PIDs, but the host's in the samples of other containers, like driver 570 and later
    Translated,
    /// The container's PIDs in lists and the host's in samples, like drivers 535.113 to 565
    Mixed,
    /// The host's PIDs everywhere, like drivers before 535.113
    Host,
}

impl Options {
    /// Returns the default settings, with the changes that these flags ask for.
    pub fn settings(&self) -> Settings {
        Settings {
            time_slice_us: self.slice_us,
            switch_us: self.switch_us,
            kernel_gap_ns: self.kernel_gap_ns,
            launch_latency_ns: self.launch_latency_ns,
            event_ns: self.event_ns,
            immediate_events: self.immediate_events,
            host_costs: !self.no_host_costs,
            queue_depth: self.queue_depth,
            process_samples: !self.no_process_samples && self.samples != Samples::None,
            true_samples: self.samples == Samples::True,
            sample_period_ms: self.sample_period_ms,
            sample_lag_ms: self.sample_lag_ms,
            averaged_samples: self.averaged_samples || !self.latest_samples,
            sample_call_us: self.sample_call_us,
            list_call_us: self.list_call_us,
            pids: match (self.host_pids, self.pids) {
                (true, _) | (_, PidKind::Host) => Pids::Host,
                (_, PidKind::Mixed) => Pids::Mixed,
                (_, PidKind::Translated) => Pids::Translated,
            },
            ..Settings::default()
        }
    }
}
