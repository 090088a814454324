//! Parses the two settings that are words: a priority, and a switch such as burst.

use std::fmt;
use std::str::FromStr;

use super::invalid::InvalidValue;

/// A tenant's priority. Tenants of low priority yield while one of high priority has work.
///
/// ```
/// # use aliquot_share::Priority;
/// assert_eq!(" High ".parse(), Ok(Priority::High));
/// assert_eq!("0".parse::<Priority>().unwrap_err().spellings(), ["high", "low"]);
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Priority {
    /// Yields to tenants of high priority.
    Low,
    /// Does not yield, and does not make others yield.
    #[default]
    Normal,
    /// Makes tenants of low priority yield.
    High,
}

impl FromStr for Priority {
    type Err = InvalidValue;

    fn from_str(text: &str) -> Result<Self, InvalidValue> {
        let is_named = |priority: &Self| bare_word(text).eq_ignore_ascii_case(&priority.to_string());
        let found = [Self::Low, Self::Normal, Self::High].into_iter().find(is_named);
        found.ok_or_else(|| InvalidValue::new(text, "is not a priority", [Self::High, Self::Low]))
    }
}

impl fmt::Display for Priority {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(["low", "normal", "high"][*self as usize])
    }
}

/// A setting that is on or off.
///
/// ```
/// # use aliquot_share::Switch;
/// assert_eq!(["True", "yes", "0"].map(str::parse), [true, true, false].map(|on| Ok(Switch(on))));
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Switch(pub bool);

impl FromStr for Switch {
    type Err = InvalidValue;

    fn from_str(text: &str) -> Result<Self, InvalidValue> {
        let is_one_of =
            |words: [&str; 4]| words.iter().any(|word| bare_word(text).eq_ignore_ascii_case(word));
        match (is_one_of(["true", "yes", "on", "1"]), is_one_of(["false", "no", "off", "0"])) {
            (false, false) => Err(InvalidValue::new(text, "is neither true nor false", [true, false])),
            (is_on, _) => Ok(Self(is_on)),
        }
    }
}

impl fmt::Display for Switch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// Strips the spaces, quotes and invisible marks that come with pasted text.
fn bare_word(text: &str) -> &str {
    text.trim_matches(|c: char| !c.is_alphanumeric() && c != '-')
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn priorities_and_switches_are_read_in_any_case_and_with_quotes() {
        assert_eq!(
            [" HIGH", "\"low\"\n", "normal"].map(str::parse),
            [Priority::High, Priority::Low, Priority::Normal].map(Ok)
        );
        assert_eq!(
            ["Yes", "'1'", "off", "FALSE"].map(str::parse),
            [true, true, false, false].map(|it| Ok(Switch(it)))
        );
        assert_eq!((Priority::High.to_string(), Switch(true).to_string()), ("high".into(), "true".into()));
    }

    #[test]
    fn any_other_word_is_refused() {
        assert!("urgent".parse::<Priority>().is_err());
        assert!(["-1", "maybe", ""].iter().all(|text| text.parse::<Switch>().is_err()));
    }
}
