//! Any text is refused or read as a value that is not zero, and that is read back the same once it is printed.

#![no_main]

use std::fmt::{Debug, Display};
use std::str::FromStr;

use aliquot_share::variables::Variables;
use aliquot_share::{Bytes, Cores, InvalidValue, Memory, Priority, Switch, Uuid};

/// Parses `text`, and checks that its value, or each suggestion in its error, can be parsed in turn.
fn parse<T: FromStr<Err = InvalidValue> + Display + Debug + PartialEq>(text: &str) -> Option<T> {
    match text.parse::<T>() {
        Ok(value) => {
            assert_eq!(value.to_string().parse::<T>().unwrap(), value);
            Some(value)
        }
        Err(error) => {
            assert!(!error.to_string().contains(char::is_control), "{error:?}");
            assert!(error.spellings().iter().all(|spelling| spelling.parse::<T>().is_ok()), "{error}");
            None
        }
    }
}

libfuzzer_sys::fuzz_target!(|text: &str| {
    assert!(parse::<Memory>(text).is_none_or(|memory| memory.on_card(Bytes(1 << 40)).0 > 0));
    assert!(parse::<Cores>(text).is_none_or(|cores| (1..=10_000).contains(&cores.0.of(10_000))));
    parse::<Priority>(text);
    let _ = text.parse::<Switch>();
    if let Ok(uuid) = text.parse::<Uuid>() {
        assert_eq!(uuid.to_string().parse::<Uuid>().unwrap(), uuid);
    }
    for name in ["CUDA_DEVICE_MEMORY_LIMIT", "CUDA_DEVICE_SM_LIMIT", "CUDA_TASK_PRIORITY"] {
        // Only a zero means "no limit" in HAMi's variables.
        if let Ok(variables) = Variables::read(&[(name.into(), text.into())]) {
            let mut before_exponent = text.chars().take_while(|c| !matches!(c, 'e' | 'E'));
            assert!(variables.is_a_share() || !before_exponent.any(|c| matches!(c, '1'..='9')), "{name}");
        }
    }
});
