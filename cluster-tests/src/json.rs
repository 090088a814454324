//! Short accessors for JSON. The tests read objects as plain JSON, so that they see exactly what was stored.

use serde_json::Value;

/// Returns the elements of a JSON array, or none if the value is not an array.
pub fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

/// Returns a JSON string, and panics if the value is not one.
#[track_caller]
pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_else(|| panic!("{value} is not a string"))
}
