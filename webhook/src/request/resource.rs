//! A resource's value: a whole number, as the API server prints it.

use aliquot_share::Memory;
use serde_json::Value;

use super::keys;
use crate::pod;
use crate::refusal::Refusal;

/// The API server prints 8000 as "8k". Past this, a count is bytes or a slip: it would be a terabyte.
const LARGEST: u64 = 999_999;
const MIG_PREFIX: &str = "nvidia.com/mig-";

pub fn field(container: &Value, key: &str) -> String {
    format!("container {:?}, resource {key}", pod::name_of(container))
}

/// The resource through which a container asks for a card: the usual one, or one of NVIDIA's others.
pub fn card_key<'a>(container: &'a Value, usual: &'a str) -> Option<&'a str> {
    let is_card = |key: &&str| key.starts_with(MIG_PREFIX) || key.starts_with("nvidia.com/gpu.");
    let others = pod::keys(&container["resources"]["limits"]).filter(is_card);
    [usual]
        .into_iter()
        .chain(others)
        .find(|key| pod::resource(container, key).is_some_and(|count| count != "0"))
}

pub fn asks_for_mig(container: &Value) -> bool {
    pod::keys(&container["resources"]["limits"]).any(|key| key.starts_with(MIG_PREFIX))
}

pub fn count(container: &Value, key: &str) -> Result<Option<u64>, Refusal> {
    let Some(text) = pod::resource(container, key) else { return Ok(None) };
    let (digits, scale) = text.strip_suffix('k').map_or((text.as_str(), 1), |digits| (digits, 1000));
    if let Some(count @ 1..=LARGEST) = digits.parse::<u64>().ok().map(|count| count.saturating_mul(scale)) {
        return Ok(Some(count));
    }

    let (fault, spelling) = match (key, text.parse()) {
        (keys::MEMORY_MIB, Ok(Memory::Size(size))) => {
            ("is a size, but this resource is a count of MiB", size.mib())
        }
        (keys::MEMORY_MIB, _) => ("is not a count of MiB from 1 to 999999", 8192),
        (keys::CORES, _) => {
            let thousandths = text.strip_suffix('m').and_then(|digits| digits.parse::<u64>().ok());
            (
                "is not a whole percentage",
                thousandths.filter(|count| (10..1000).contains(count)).map_or(30, |count| count / 10),
            )
        }
        _ => ("is not a count of cards", 1),
    };
    Err(Refusal::spelling(field(container, key), &text, fault, spelling))
}
