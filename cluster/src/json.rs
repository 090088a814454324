//! Reading objects as plain JSON. What has the wrong type counts as absent.

use serde_json::Value;

/// A list's elements.
pub fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

/// A map's entries.
pub fn entries(map: &Value) -> impl Iterator<Item = (&str, &Value)> {
    map.as_object().into_iter().flatten().map(|(key, value)| (key.as_str(), value))
}

/// A string, or the empty one.
pub fn string(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

/// The number that a Kubernetes quantity such as `8k`, `4Gi` or `250m` stands for.
pub fn quantity(value: &Value) -> Option<f64> {
    let Some(text) = value.as_str() else { return value.as_f64() };
    let scaled = |suffixes: &[&str], base: f64| {
        let mut powers = suffixes.iter().zip(1..);
        powers.find_map(|(suffix, power)| Some((text.strip_suffix(suffix)?, base.powi(power))))
    };
    let (digits, scale) = scaled(&["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"], 1024.0)
        .or_else(|| scaled(&["k", "M", "G", "T", "P", "E"], 1000.0))
        .or_else(|| scaled(&["m", "u", "n"], 0.001))
        .unwrap_or((text, 1.0));
    digits.parse::<f64>().ok().map(|number| number * scale).filter(|number| number.is_finite())
}

#[cfg(test)]
mod tests {
    #[test]
    fn quantities_are_read_as_the_api_server_prints_them() {
        let read = ["8k", "4Ki", "250m", "1e3", "7", "inf", "8x"].map(|text| super::quantity(&text.into()));
        assert_eq!(read, [Some(8000.0), Some(4096.0), Some(0.25), Some(1000.0), Some(7.0), None, None]);
    }
}
