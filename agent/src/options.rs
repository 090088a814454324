//! The command line.

use std::net::SocketAddr;
use std::path::PathBuf;

use aliquot_cluster::Mode;

const NVML: &str = "libnvidia-ml.so.1";
/// Where distributions, NVIDIA's driver container, WSL and GKE put it.
const LIBRARY_DIRS: [&str; 8] = [
    "usr/lib/x86_64-linux-gnu",
    "usr/lib/x86_64-linux-gnu/nvidia/current",
    "usr/lib/aarch64-linux-gnu",
    "usr/lib64",
    "usr/lib",
    "usr/lib/wsl/lib",
    "lib64",
    "lib",
];

/// Publishes a node's NVIDIA cards, prepares claims on them, and watches their tenants.
///
/// Paths are the host's. In a container, mount each at the same path.
#[derive(clap::Parser)]
#[command(version, args_override_self = true)]
pub struct Options {
    /// The name of this node
    #[arg(long, value_name = "NAME", env = "NODE_NAME")]
    pub node: String,
    /// Who hands out the cards
    #[arg(long, value_enum, default_value_t)]
    pub mode: Mode,
    /// The address for /metrics, /healthz and /readyz
    #[arg(long, value_name = "IP:PORT", default_value = "0.0.0.0:9835")]
    pub listen: SocketAddr,

    /// The kubelet's root folder
    #[arg(long, value_name = "DIR", default_value = "/var/lib/kubelet")]
    pub kubelet_dir: PathBuf,
    /// Where the root of the driver's files is mounted [default: where the loader finds NVML]
    #[arg(long, value_name = "DIR")]
    driver_root: Option<PathBuf>,
    /// Where the container runtime reads CDI specs that are made at run time
    #[arg(long, value_name = "DIR", default_value = "/var/run/cdi")]
    pub cdi_dir: PathBuf,
    /// The other place to look for the NVIDIA container toolkit's spec
    #[arg(long, value_name = "DIR", default_value = "/etc/cdi")]
    pub static_cdi_dir: PathBuf,
    /// For libraries, policies and checkpoints. It must outlast a reboot and allow execution
    #[arg(long, value_name = "DIR", default_value = "/var/lib/aliquot")]
    pub state_dir: PathBuf,
    /// For ledgers, the board and the status that `aliquot top` reads. It should be in memory
    #[arg(long, value_name = "DIR", default_value = "/run/aliquot")]
    pub run_dir: PathBuf,

    /// How many times over a card's memory may be booked
    #[arg(long, value_name = "RATIO", default_value = "1", value_parser = ratio)]
    pub memory_ratio: f64,
    /// How many times over a card's time may be booked
    #[arg(long, value_name = "RATIO", default_value = "1", value_parser = ratio)]
    pub cores_ratio: f64,
    /// The most pods on one card
    #[arg(long, value_name = "COUNT", default_value_t = 50, value_parser = clap::value_parser!(u64).range(1..=1000))]
    pub pods_per_card: u64,
    /// Give pods no folder in common. They then have no burst or priority
    #[arg(long)]
    pub no_board: bool,
    /// Leave out the cards in the node's annotation hami.io/device-cordon
    #[arg(long)]
    pub compatibility: bool,
    /// The resource through which a device plugin would hand out the same cards
    #[arg(long, value_name = "NAME", default_value = "nvidia.com/gpu")]
    pub card_resource: String,
    /// Evict a pod that stays over its memory, or uses a shared card without the library
    #[arg(long)]
    pub evict: bool,
}

fn ratio(text: &str) -> Result<f64, String> {
    let ratio = text.trim().parse().ok().filter(|ratio| (0.1..=100.0).contains(ratio));
    ratio.ok_or_else(|| "a ratio is a number from 0.1 to 100, such as 1.5".into())
}

impl Options {
    /// The paths at which NVML may be, the likeliest first.
    pub fn nvml_places(&self) -> Vec<PathBuf> {
        match &self.driver_root {
            Some(root) => LIBRARY_DIRS.iter().map(|dir| root.join(dir).join(NVML)).collect(),
            None => vec![NVML.into()],
        }
    }
}
