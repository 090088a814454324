//! Why the agent is not ready, if it is not.

use std::collections::BTreeMap;

use aliquot_cluster::Mode;
use anyhow::Result;
use parking_lot::Mutex;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Check {
    Publishing,
    /// The driver's files for containers.
    Toolkit,
    Kubelet,
}

pub struct Readiness(Mutex<BTreeMap<Check, String>>);

impl Readiness {
    pub fn new(mode: Mode) -> Self {
        let waiting = [
            (Check::Publishing, "the cards have not been published yet"),
            (Check::Toolkit, "the NVIDIA container toolkit's spec has not been read yet"),
            (Check::Kubelet, "the kubelet has not registered the agent; check the kubelet's folder"),
        ];
        let waiting = waiting.into_iter().take(if mode == Mode::Dra { usize::MAX } else { 1 });
        Self(Mutex::new(waiting.map(|(check, reason)| (check, reason.to_owned())).collect()))
    }

    /// Records how a check came out, and returns its fault if that is news.
    pub fn set(&self, check: Check, outcome: Result<()>) -> Option<String> {
        let mut faults = self.0.lock();
        let Err(error) = outcome else {
            if faults.remove(&check).is_some() && faults.is_empty() {
                log::info!("ready");
            }
            return None;
        };
        let fault = format!("{error:#}");
        let is_news = faults.insert(check, fault.clone()).as_ref() != Some(&fault);
        is_news.then_some(fault)
    }

    pub fn fault(&self, check: Check) -> Option<String> {
        self.0.lock().get(&check).cloned()
    }

    pub fn faults(&self) -> Vec<String> {
        self.0.lock().values().cloned().collect()
    }
}
