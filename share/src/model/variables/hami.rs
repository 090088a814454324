//! Reads HAMi's environment variables, in HAMi's units, so that a workload written for HAMi keeps its limits.
//!
//! There is one difference. HAMi runs with no limit when it cannot read a value, and aliquot refuses the value.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::PathBuf;

use super::error::Error;
use crate::model::policy::Policy;
use crate::model::{Bytes, Cores, Memory, Priority, Share, Switch};

const MEMORY: &str = "CUDA_DEVICE_MEMORY_LIMIT";
const CORES: &str = "CUDA_DEVICE_SM_LIMIT";
const PRIORITY: &str = "CUDA_TASK_PRIORITY";
const CORES_POLICY: &str = "GPU_CORE_UTILIZATION_POLICY";
const CACHE: &str = "CUDA_DEVICE_MEMORY_SHARED_CACHE";
const DEFAULT_CACHE: &str = "/tmp/cudevshr.cache";

/// Switches that aliquot does not obey, and why.
const WITHOUT_EQUIVALENT: [(&str, &str); 3] = [
    ("CUDA_DISABLE_CONTROL", "a program cannot switch its share off"),
    ("CUDA_OVERSUBSCRIBE", "memory is never swapped to the host"),
    ("ACTIVE_OOM_KILLER", "an allocation past the share fails, and nothing is killed"),
];

/// A general limit for every card, and limits for single cards that replace it.
#[derive(Debug)]
struct PerCard<T> {
    every: Option<T>,
    by_index: BTreeMap<usize, T>,
}

impl<T> Default for PerCard<T> {
    fn default() -> Self {
        Self { every: None, by_index: BTreeMap::new() }
    }
}

impl<T: Copy + Ord> PerCard<T> {
    /// Stores a limit. `suffix` is empty for the general limit, or names a card, as "_1" does.
    ///
    /// A `limit` of `None` stands for zero, which in HAMi means that no limit is set.
    fn set(&mut self, suffix: &str, limit: Option<T>) {
        match index_in(suffix) {
            Some(index) => self.by_index.extend(limit.map(|limit| (index, limit))),
            None => self.every = limit,
        }
    }

    /// Returns a card's limit. A card whose index is unknown could be any card, so it gets the tightest.
    fn on_card(&self, index: Option<usize>) -> Option<T> {
        match index {
            Some(index) => self.by_index.get(&index).copied().or(self.every),
            None => self.by_index.values().copied().chain(self.every).min(),
        }
    }

    fn is_set(&self) -> bool {
        self.on_card(None).is_some()
    }
}

/// The limits and settings in HAMi's variables.
#[derive(Debug, Default)]
pub struct Hami {
    memory: PerCard<Bytes>,
    cores: PerCard<Cores>,
    /// The priority that is asked for.
    pub priority: Option<Priority>,
    /// Whether the cores limit applies only while others want the card. `None` if the variable is unset.
    allows_burst: Option<bool>,
    /// The path of the file through which HAMi joins processes into one tenant.
    cache: Option<OsString>,
    /// A warning for each switch that aliquot does not obey.
    ignored: Vec<String>,
}

impl Hami {
    pub(super) fn read(variables: &[(OsString, OsString)]) -> Result<Self, Error> {
        let mut hami = Self::default();
        for (name, value) in variables.iter().filter(|(_, value)| !value.is_empty()) {
            let (name, text) = (name.to_string_lossy(), value.to_string_lossy());
            match &*name {
                CACHE => hami.cache = Some(value.clone()),
                _ => hami.set(&name, &text).map_err(|wanted| Error::Hami {
                    name: name.to_string(),
                    value: text.chars().take(64).collect(),
                    wanted,
                })?,
            }
        }
        Ok(hami)
    }

    /// Stores one variable, if it is HAMi's. The error says what the value should have been.
    fn set(&mut self, name: &str, value: &str) -> Result<(), &'static str> {
        let suffix_after =
            |start| name.strip_prefix(start).filter(|suffix| suffix.is_empty() || index_in(suffix).is_some());
        if let Some(suffix) = suffix_after(MEMORY) {
            self.memory.set(suffix, size(value).ok_or("a size; write one such as \"4096m\" or \"4g\"")?);
        } else if let Some(suffix) = suffix_after(CORES) {
            self.cores.set(suffix, percent(value).ok_or("a percentage; write one such as \"30\"")?);
        } else if name == PRIORITY {
            let number: u32 =
                value.trim().parse().map_err(|_| "a priority; write 0 for high or 1 for low")?;
            self.priority = Some(if number == 0 { Priority::High } else { Priority::Low });
        } else if name == CORES_POLICY {
            match value.trim().to_ascii_lowercase().as_str() {
                "default" => self.allows_burst = Some(true),
                "force" => self.allows_burst = Some(false),
                "disable" => self
                    .ignored
                    .push(format!("{name}=disable is ignored: a program cannot switch its share off")),
                _ => return Err("a policy; write \"default\" or \"force\""),
            }
        } else if let Some((_, reason)) = WITHOUT_EQUIVALENT.iter().find(|(known, _)| *known == name)
            && value.parse() != Ok(Switch(false))
        {
            self.ignored.push(format!("{name} is ignored: {reason}"));
        }
        Ok(())
    }

    /// Returns whether the variables are enough to make a tenant.
    pub fn is_a_share(&self) -> bool {
        self.memory.is_set() || self.cores.is_set() || self.priority.is_some()
    }

    /// Returns whether some card has a limit of its own.
    pub fn goes_by_index(&self) -> bool {
        !self.memory.by_index.is_empty() || !self.cores.by_index.is_empty()
    }

    pub(super) fn on_card(&self, index: Option<usize>) -> Share {
        Share {
            memory: self.memory.on_card(index).map(Memory::Size),
            cores: self.cores.on_card(index),
            ..Share::default()
        }
    }

    /// Returns whether the variables allow or forbid a burst, or `None` if they have no say.
    ///
    /// They can allow one only above their own cores limit. Otherwise a program could lift the limit of its policy.
    pub fn burst(&self) -> Option<bool> {
        self.allows_burst.filter(|&allows_burst| !allows_burst || self.cores.is_set())
    }

    /// Returns the ledger of a tenant that has no policy. It is a file beside HAMi's cache, so that processes which
    /// name the same cache form one tenant, as they do under HAMi.
    pub fn ledger(&self) -> PathBuf {
        let mut path = self.cache.clone().unwrap_or(DEFAULT_CACHE.into());
        path.push(".aliquot");
        std::path::absolute(&path).unwrap_or(path.into())
    }

    /// Returns a warning for each variable that has no effect.
    pub fn ignored(&self, policies: &[Policy], has_own_ledger: bool) -> impl Iterator<Item = String> {
        let is_raise = self.priority == Some(Priority::High)
            && policies.first().is_some_and(|policy| policy.share.priority != Priority::High);
        let priority =
            is_raise.then(|| format!("{PRIORITY}=0 is ignored: a program cannot raise its priority"));
        let cache = (has_own_ledger && self.cache.is_some())
            .then(|| format!("{CACHE} is ignored: the tenant has a ledger"));
        self.ignored.iter().cloned().chain(priority).chain(cache)
    }
}

/// Returns the card index in a suffix such as "_1".
fn index_in(suffix: &str) -> Option<usize> {
    suffix.strip_prefix('_')?.parse().ok()
}

/// Parses a size as HAMi does: every unit is binary, and a bare number is bytes.
///
/// Returns `None` for invalid text, and `Some(None)` for zero, which means no limit.
fn size(text: &str) -> Option<Option<Bytes>> {
    let text = text.trim().to_ascii_lowercase();
    let (number, unit) =
        text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len()));
    let unit = match unit.trim().trim_end_matches('b').trim_end_matches('i') {
        "" => "B".to_owned(),
        unit @ ("k" | "m" | "g") => format!("{unit}i"),
        _ => return None,
    };
    match format!("{number}{unit}").parse() {
        Ok(Memory::Size(size)) => Some(Some(size)),
        _ => is_zero(number).then_some(None),
    }
}

/// Parses a percentage. Returns `None` for invalid text, and `Some(None)` for zero, which means no limit.
fn percent(text: &str) -> Option<Option<Cores>> {
    let text = text.trim().trim_end_matches('%').trim_end();
    let number = text.parse::<f64>().ok().filter(|number| number.is_finite())?;
    if is_zero(text) { Some(None) } else { format!("{}%", number.min(100.0)).parse().ok().map(Some) }
}

/// Returns whether a number is written as zero. One that is only too small for an `f64` must not mean "no limit".
fn is_zero(number: &str) -> bool {
    let mut digits = number.chars().take_while(|c| !matches!(c, 'e' | 'E'));
    number.parse() == Ok(0.0) && !digits.any(|digit| matches!(digit, '1'..='9'))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(variables: &[(&str, &str)]) -> Result<Hami, Error> {
        Hami::read(&Vec::from_iter(variables.iter().map(|&(name, value)| (name.into(), value.into()))))
    }

    #[test]
    fn amounts_have_hamis_units_and_zero_is_no_limit() {
        for (text, mib) in [("3000m", 3000), ("2G", 2048), (" 1.5 GiB", 1536), ("4096k", 4), ("8388608", 8)] {
            assert_eq!(size(text), Some(Some(Bytes::from_mib(mib))), "{text:?}");
        }
        assert_eq!((size("0"), size("0m"), percent("0")), (Some(None), Some(None), Some(None)));
        assert_eq!(["1", "30 %", "250"].map(percent), ["1%", "30%", "100%"].map(|it| Some(it.parse().ok())));
    }

    #[test]
    fn what_cannot_be_read_is_refused_by_name() {
        for (name, value) in [
            (MEMORY, "4096"),
            (MEMORY, "-1g"),
            ("CUDA_DEVICE_MEMORY_LIMIT_1", "lots"),
            (CORES, "-5"),
            (CORES, "nan"),
            (CORES, "999e-99999"),
            (PRIORITY, "urgent"),
            (CORES_POLICY, "sometimes"),
        ] {
            let message = read(&[(name, value)]).unwrap_err().to_string();
            assert!(message.starts_with(&format!("{name}: {value:?} is not")), "{message}");
        }
    }

    #[test]
    fn a_size_that_is_too_small_for_a_float_is_not_taken_for_zero() {
        assert_eq!(size(&format!("0.{}1g", "0".repeat(400))), None);
    }

    #[test]
    fn a_cards_own_limit_replaces_the_general_one_unless_it_is_zero() {
        let limits =
            [(MEMORY, "2g"), ("CUDA_DEVICE_MEMORY_LIMIT_0", "0"), ("CUDA_DEVICE_MEMORY_LIMIT_1", "4g")];
        let hami = read(&limits).unwrap();
        let caps = [Some(0), Some(1), Some(2), None].map(|index| hami.on_card(index).memory);
        assert_eq!(caps, ["2Gi", "4Gi", "2Gi", "2Gi"].map(|cap| cap.parse().ok()));
    }

    #[test]
    fn the_default_policy_never_grants_a_burst_on_anothers_limit() {
        let burst = |policy, limit| read(&[(CORES_POLICY, policy), (CORES, limit)]).unwrap().burst();
        assert_eq!([burst("default", "30"), burst("default", "0")], [Some(true), None]);
        assert_eq!([burst("FORCE", "0"), burst("", "30"), burst("disable", "30")], [Some(false), None, None]);
    }
}
