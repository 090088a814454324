//! Earlier names of the helpers, for callers that have not been updated yet.
#![allow(missing_docs)]

use std::path::Path;
use std::process::Command;

use crate::machine::TestMachine;
use crate::probe::Probe;
use crate::tenant::Tenant;

#[deprecated = "use `TestMachine`, in a variable called `machine`"]
pub type Rig = TestMachine;

#[deprecated = "use `lock_timed_tests`"]
pub fn wall_clock_turn() -> std::sync::MutexGuard<'static, ()> {
    crate::progress::lock_timed_tests()
}

impl TestMachine {
    #[deprecated = "use `open`"]
    pub fn adopt(dir: &Path) -> Self {
        Self::open(dir)
    }

    #[deprecated = "use `in_container`"]
    pub fn contained(&self, tenant: &Tenant, mounts: &[[String; 2]], program: &Path) -> Command {
        self.in_container(tenant, mounts, program)
    }

    pub fn busy_percent(&self, (card, pid): (usize, u32)) -> f64 {
        let before = self.card(card);
        std::thread::sleep(std::time::Duration::from_millis(500));
        self.card(card).busy_percent_since(&before, pid)
    }
}

impl Tenant {
    #[deprecated = "use `charged_bytes`"]
    pub fn booked(&self, card: usize) -> u64 {
        self.charged_bytes(card)
    }
}

impl Probe {
    #[deprecated = "use `allocate`"]
    pub fn take(&mut self, kind: &str, bytes: u64) -> Option<u64> {
        self.allocate(kind, bytes)
    }

    #[deprecated = "use `free`"]
    pub fn give(&mut self, tokens: impl IntoIterator<Item = u64>) {
        self.free(tokens)
    }
}
