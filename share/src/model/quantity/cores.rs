//! Parses the cores part of a share, which is a percentage of a card's time.

use std::fmt;
use std::str::FromStr;

use super::invalid::{InvalidValue, NO_GUESS};
use super::number::{self, Number};
use super::percent::Percent;

/// A percentage of a card's time.
///
/// ```
/// # use aliquot_share::Cores;
/// assert_eq!("30".parse::<Cores>(), "30 %".parse());
/// assert_eq!("0.3".parse::<Cores>().unwrap_err().spellings(), ["30", "0.3%"]);
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Cores(pub Percent);

impl Cores {
    /// Returns one card's part when `total` cores are spread evenly over `cards` cards.
    pub fn spread(total: u64, cards: u64) -> Result<Self, InvalidValue> {
        let text = total.to_string();
        let each = Number::whole(total).over(cards.max(1));
        // A total is a plain count, so the suggestion has no percent sign.
        Percent::new(&text, each)
            .map(Self)
            .map_err(|error| InvalidValue::new(&text, error.fault, [100 * cards]))
    }

    /// Parses `text`. The suggestions in the error have not been checked yet.
    fn read(text: &str) -> Result<Self, InvalidValue> {
        let (number, unit) = number::split(text)?;
        match unit.to_ascii_lowercase().as_str() {
            "" if number < Number::whole(1) || (number == Number::whole(1) && text.contains('.')) => {
                Err(InvalidValue::new(
                    text,
                    "could be a fraction or a percentage",
                    [number.times(100).to_string(), format!("{number}%")],
                ))
            }
            "m" => Err(InvalidValue::new(
                text,
                "is in thousandths, but cores are a percentage",
                [number.over(10)],
            )),
            "" | "core" | "cores" => Percent::new(text, number).map(Self),
            _ if number::is_percent(unit) => Percent::new(text, number).map(Self),
            _ => Err(InvalidValue::new(text, "is not a percentage of the card's time", NO_GUESS)),
        }
    }
}

impl FromStr for Cores {
    type Err = InvalidValue;

    fn from_str(text: &str) -> Result<Self, InvalidValue> {
        Self::read(text).map_err(|error| error.with_valid_spellings(Self::read, &["30"]))
    }
}

impl fmt::Display for Cores {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}%", self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn clear_spellings_are_read() {
        for (text, meaning) in [
            ("30", "30%"),
            (" 30 %\n", "30%"),
            ("30.0", "30%"),
            ("30 cores", "30%"),
            ("12.5", "12.5%"),
            ("0.5%", "0.5%"),
            ("100", "100%"),
            ("1", "1%"),
        ] {
            assert_eq!(text.parse::<Cores>().unwrap().to_string(), meaning, "{text:?}");
        }
    }

    #[test]
    fn a_total_is_spread_over_cards_unless_it_is_more_than_they_have() {
        assert_eq!(Cores::spread(150, 2).unwrap().to_string(), "75%");
        assert_eq!(Cores::spread(301, 3).unwrap_err().spellings(), ["300"]);
    }

    #[test]
    fn the_rest_is_refused_with_the_likely_spelling() {
        for (text, spelling) in [
            ("0.25", "25"),
            ("1.0", "100"),
            ("400m", "40"),
            ("130", "100%"),
            ("100.01", "100%"),
            ("-20", "20"),
            ("12,5", "12.5"),
            ("0", "30"),
            ("8Gi", "30"),
            ("half", "30"),
        ] {
            assert_eq!(text.parse::<Cores>().unwrap_err().spellings()[0], spelling, "{text:?}");
        }
    }
}
