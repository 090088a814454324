//! A card's UUID, which names the same card in every container and under any `CUDA_VISIBLE_DEVICES`.

use std::fmt;
use std::str::FromStr;

/// A card's UUID. It is the card's key in policies, ledgers and on the board.
///
/// ```
/// # use aliquot_share::Uuid;
/// let text = "GPU-51d07c3a-94be-4f21-8a6d-03e5b7c91f47";
/// assert_eq!(text.parse::<Uuid>().unwrap().to_string(), text);
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Uuid(pub u128);

/// Text that is not a whole UUID.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0:?} is not a card's UUID; write it as `nvidia-smi -L` does, \"GPU-\" and 32 hexadecimal digits")]
pub struct InvalidUuid(String);

impl FromStr for Uuid {
    type Err = InvalidUuid;

    /// Reads a UUID with or without its "GPU-" or "MIG-" prefix.
    fn from_str(text: &str) -> Result<Self, InvalidUuid> {
        let lower = text.trim().to_ascii_lowercase();
        let digits = ["gpu-", "mig-"].iter().find_map(|kind| lower.strip_prefix(kind)).unwrap_or(&lower);
        let digits = digits.replace('-', "");
        let is_whole = digits.len() == 32 && digits.bytes().all(|digit| digit.is_ascii_hexdigit());
        let number = u128::from_str_radix(&digits, 16).ok().filter(|_| is_whole);
        number.map(Self).ok_or_else(|| InvalidUuid(text.chars().take(64).collect()))
    }
}

impl fmt::Display for Uuid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let hex = format!("{:032x}", self.0);
        write!(f, "GPU-{}-{}-{}-{}-{}", &hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_whole_uuid_is_read() {
        let digits = "00d07c3a-94be-4f21-8a6d-03e5b7c91f47";
        for text in [format!(" GPU-{digits}\n"), format!("MIG-{digits}"), digits.to_uppercase()] {
            assert_eq!(text.parse(), Ok(Uuid(0x00d07c3a_94be_4f21_8a6d_03e5b7c91f47)), "{text:?}");
        }
        for text in ["", "0", "GPU-00d07c3a", &format!("GPU-{digits}0"), &format!("+{}", &digits[1..])] {
            assert!(text.parse::<Uuid>().is_err(), "{text:?}");
        }
    }
}
