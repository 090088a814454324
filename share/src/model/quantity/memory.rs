//! Parses the memory part of a share, which is a size or a percentage of the card.

use std::fmt;
use std::str::FromStr;

use super::bytes::Bytes;
use super::invalid::{InvalidValue, NO_GUESS};
use super::number::{self, Number};
use super::percent::Percent;

const SMALLEST: Bytes = Bytes::from_mib(1);
const LARGEST: Bytes = Bytes::from_mib(16 << 20);
/// A number with no unit is read as bytes from here up, because as MiB it would be past [`LARGEST`].
const SMALLEST_BARE_BYTES: Number = Number::whole(LARGEST.mib());

/// A size, or a part of whichever card the tenant lands on.
///
/// ```
/// # use aliquot_share::{Bytes, Memory};
/// let quarter: Memory = "25%".parse().unwrap();
/// assert_eq!(quarter.on_card(Bytes::from_mib(16384)), Bytes::from_mib(4096));
/// assert_eq!("4096".parse::<Memory>().unwrap_err().spellings(), ["4096Mi"]);
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Memory {
    /// The same size on every card.
    Size(Bytes),
    /// A part of the card.
    Part(Percent),
}

impl Memory {
    /// Returns the cap on a card of this size. It is in whole mebibytes, and never more than the card.
    pub fn on_card(self, card: Bytes) -> Bytes {
        let cap = match self {
            Self::Size(size) => size.min(card),
            Self::Part(part) => Bytes(part.of(card.0)),
        };
        Bytes::from_mib(cap.mib())
    }

    /// Returns one card's part when `total` is spread evenly over `cards` cards.
    pub fn spread(total: Bytes, cards: u64) -> Result<Self, InvalidValue> {
        Self::sized(&total.to_string(), Bytes(total.0 / cards.max(1)), NO_GUESS)
    }

    /// Parses `text`. The suggestions in the error have not been checked yet.
    fn read(text: &str) -> Result<Self, InvalidValue> {
        let (number, unit) = number::split(text)?;
        if number::is_percent(unit) {
            return Percent::new(text, number).map(Self::Part);
        }
        let in_mib = format!("{number}Mi");
        let scale: u64 = match unit.to_ascii_lowercase().as_str() {
            "" if number < SMALLEST_BARE_BYTES => {
                return Err(InvalidValue::new(text, "has no unit", guess_unit(number)));
            }
            "m" if unit == "m" => {
                return Err(InvalidValue::new(text, "is in thousandths of a byte to Kubernetes", [in_mib]));
            }
            "" | "b" | "bytes" => 1,
            "k" | "kb" => 1_000,
            "m" | "mb" => 1_000_000,
            "g" | "gb" => 1_000_000_000,
            "t" | "tb" => 1_000_000_000_000,
            "ki" | "kib" => 1 << 10,
            "mi" | "mib" => 1 << 20,
            "gi" | "gib" => 1 << 30,
            "ti" | "tib" => 1 << 40,
            other => {
                let guess = [('m', in_mib), ('g', format!("{number}Gi"))]
                    .into_iter()
                    .filter(|(initial, _)| other.starts_with(*initial));
                return Err(InvalidValue::new(text, "has an unknown unit", guess.map(|(_, guess)| guess)));
            }
        };
        let size = Bytes(number.times(scale).floor());
        // Kubernetes prints a count of 20,000 as "20k", and HAMi reads such a count as MiB. So suggest 20000Mi.
        Self::sized(text, size, [if scale <= 1000 { format!("{}Mi", size.0) } else { in_mib }])
    }

    /// Accepts a size that a card could have, and refuses any other with `guess` as the suggestion.
    fn sized(
        text: &str,
        size: Bytes,
        guess: impl IntoIterator<Item = impl ToString>,
    ) -> Result<Self, InvalidValue> {
        if size < SMALLEST {
            Err(InvalidValue::new(text, "is less than 1Mi", guess))
        } else if size > LARGEST {
            Err(InvalidValue::new(text, "is more than 16Ti, which no card has", guess))
        } else {
            Ok(Self::Size(size))
        }
    }
}

/// Guesses, from the size of a number, which unit its author left out.
fn guess_unit(number: Number) -> Vec<String> {
    if number < Number::whole(1) {
        vec![format!("{}%", number.times(100)), format!("{number}Gi")]
    } else if number <= Number::whole(200) {
        vec![format!("{number}Gi"), format!("{number}%")]
    } else {
        vec![format!("{number}Mi")]
    }
}

impl FromStr for Memory {
    type Err = InvalidValue;

    fn from_str(text: &str) -> Result<Self, InvalidValue> {
        Self::read(text).map_err(|error| error.with_valid_spellings(Self::read, &["8Gi", "25%"]))
    }
}

impl fmt::Display for Memory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Size(size) => size.fmt(f),
            Self::Part(part) => write!(f, "{part}%"),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn clear_spellings_are_read() {
        for (text, meaning) in [
            ("16Gi", "16Gi"),
            ("16.0Gi", "16Gi"),
            ("16384Mi", "16Gi"),
            ("16G", "16G"),
            ("16 GB", "16G"),
            ("8GiB", "8Gi"),
            ("8 gi", "8Gi"),
            ("\u{feff}\u{201c}8\u{a0}Gi\u{201d}\r\n", "8Gi"),
            (".5Gi", "512Mi"),
            ("8589934592", "8Gi"),
            ("8e9", "8G"),
            ("8e+9", "8G"),
            ("5e-1Gi", "512Mi"),
            ("500M", "500M"),
            ("1Mi", "1Mi"),
            ("2048Ki", "2Mi"),
            ("16Ti", "16384Gi"),
            ("16777216", "16Mi"),
            ("1.50000000000Gi", "1536Mi"),
            ("12.5%", "12.5%"),
            ("33.333 %", "33.33%"),
        ] {
            assert_eq!(text.parse::<Memory>().unwrap().to_string(), meaning, "{text:?}");
        }
    }

    #[test]
    fn the_rest_is_refused_with_the_likely_spelling() {
        for (text, spelling) in [
            ("16384", "16384Mi"),
            ("8", "8Gi"),
            ("1", "1Gi"),
            ("0.3", "30%"),
            ("500m", "500Mi"),
            ("20k", "20000Mi"),
            ("1,5Gi", "1.5Gi"),
            ("8,192Mi", "8192Mi"),
            ("6 gigs", "6Gi"),
            ("1/3", "33.33%"),
            ("130%", "100%"),
            ("-2Gi", "2Gi"),
            ("-1", "8Gi"),
            ("0", "8Gi"),
            ("0%", "8Gi"),
            ("1e30", "8Gi"),
            ("1.2.3Gi", "8Gi"),
            ("", "8Gi"),
        ] {
            assert_eq!(text.parse::<Memory>().unwrap_err().spellings()[0], spelling, "{text:?}");
        }
    }

    #[test]
    fn a_total_is_spread_evenly_over_cards() {
        assert_eq!(Memory::spread(Bytes::from_mib(6144), 3).unwrap().to_string(), "2Gi");
    }

    #[test]
    fn a_huge_value_is_not_repeated_in_full() {
        let message = "9".repeat(1 << 20).parse::<Memory>().unwrap_err().to_string();
        assert!(message.contains("longer than 64") && message.len() < 200, "{message}");
    }

    #[test]
    fn a_cap_is_never_larger_than_the_card() {
        let card = Bytes::from_mib(16384);
        assert_eq!("80Gi".parse::<Memory>().unwrap().on_card(card), card);
    }

    proptest! {
        #[test]
        fn text_is_read_to_a_value_that_survives_printing_or_gets_a_valid_spelling(
            text in "[-+ ]?[0-9.,]{0,24}(e-?[0-9]{1,11})? ?(|%|m|M|k|Gi|MiB|Ti|x)|\\PC{0,8}"
        ) {
            match text.parse::<Memory>() {
                Ok(memory) => {
                    prop_assert_eq!(memory.to_string().parse(), Ok(memory));
                    prop_assert!(memory.on_card(Bytes::from_mib(16384)) >= SMALLEST);
                }
                Err(error) => prop_assert!(error.spellings()[0].parse::<Memory>().is_ok()),
            }
        }
    }
}
