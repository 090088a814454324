//! The two ways of running aliquot in a cluster. The webhook and the agent each take the mode as `--mode`,
//! and the chart gives both the same one.

/// Says which component assigns cards to pods.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Mode {
    /// Another component assigns the cards, usually NVIDIA's device plugin
    #[default]
    Attach,
    /// aliquot assigns the cards, through Dynamic Resource Allocation (DRA)
    Dra,
}
