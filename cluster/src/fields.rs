//! Reads only the wanted fields of a Kubernetes object, and tolerates those that the types cannot hold.
//!
//! Parsed JSON takes up to fifty times the memory of its text, and most of a large pod is of no use to aliquot. So
//! [`Fields::read`] skips the rest while it parses. `view` does that for watched objects, and the webhook for reviews.

use std::borrow::Cow;
use std::cell::Cell;
use std::fmt;

use serde::de::{self, DeserializeOwned, DeserializeSeed, Deserializer, IgnoredAny, MapAccess, SeqAccess};
use serde_json::{Map, Value};
use serde_path_to_error::{Path, Segment};

use self::Fields::{All, Only};

/// Each unreadable field costs another pass over the object, so their number is limited.
const MAX_UNREADABLE_FIELDS: usize = 64;

/// Selects all of an object's metadata that aliquot reads. The largest part, `managedFields`, is not among it.
pub const METADATA: Fields = Only(&[
    ("name", All),
    ("generateName", All),
    ("namespace", All),
    ("uid", All),
    ("resourceVersion", All),
    ("generation", All),
    ("creationTimestamp", All),
    ("deletionTimestamp", All),
    ("labels", All),
    ("annotations", All),
    ("ownerReferences", All),
]);

/// Selects parts of a JSON value. On a list, the selection applies to each item.
#[derive(Clone, Copy)]
pub enum Fields {
    /// Selects the whole value.
    All,
    /// Selects the fields with these names, and says what is wanted of each.
    Only(&'static [(&'static str, Fields)]),
}

/// Limits how much is kept of a text, and with that the memory that it takes.
pub struct Allowance {
    /// Each count is `None` once it has been exceeded.
    objects: Cell<Option<usize>>,
    values: Cell<Option<usize>>,
}

impl Allowance {
    /// Allows this many JSON objects, and this many values of any type.
    pub fn new(objects: usize, values: usize) -> Self {
        Self { objects: Some(objects).into(), values: Some(values).into() }
    }

    /// Returns whether reading failed because there was too much to keep.
    pub fn is_exceeded(&self) -> bool {
        self.objects.get().is_none() || self.values.get().is_none()
    }
}

fn take_one<E: de::Error>(count: &Cell<Option<usize>>) -> Result<(), E> {
    count.set(count.get().and_then(|left| left.checked_sub(1)));
    count.get().map(drop).ok_or_else(|| E::custom("too many values"))
}

impl Fields {
    /// Parses the selected fields, and stops as soon as they exceed the allowance.
    pub fn read<'de, D: Deserializer<'de>>(self, json: D, allowance: &Allowance) -> Result<Value, D::Error> {
        Reader { fields: self, allowance }.deserialize(json)
    }

    fn of(self, key: &str) -> Option<Self> {
        match self {
            All => Some(All),
            Only(wanted) => wanted.iter().find(|(name, _)| *name == key).map(|&(_, fields)| fields),
        }
    }
}

/// Builds one value for [`Fields::read`].
#[derive(Clone, Copy)]
struct Reader<'a> {
    fields: Fields,
    allowance: &'a Allowance,
}

impl<'de> DeserializeSeed<'de> for Reader<'_> {
    type Value = Value;

    fn deserialize<D: Deserializer<'de>>(self, json: D) -> Result<Value, D::Error> {
        take_one(&self.allowance.values)?;
        json.deserialize_any(self)
    }
}

impl<'de> de::Visitor<'de> for Reader<'_> {
    type Value = Value;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("JSON")
    }

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_bool<E>(self, value: bool) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_i64<E>(self, value: i64) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_u64<E>(self, value: u64) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_f64<E>(self, value: f64) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_str<E>(self, value: &str) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Value, A::Error> {
        std::iter::from_fn(|| items.next_element_seed(self).transpose()).collect()
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Value, A::Error> {
        take_one(&self.allowance.objects)?;
        let mut kept = Map::new();
        while let Some(key) = entries.next_key::<String>()? {
            match self.fields.of(&key) {
                Some(fields) => _ = kept.insert(key, entries.next_value_seed(Self { fields, ..self })?),
                None => _ = entries.next_value::<IgnoredAny>()?,
            }
        }
        Ok(kept.into())
    }
}

/// Deserializes `json`, and treats each field that `T` cannot hold as absent. A newer Kubernetes
/// could send such a field.
pub fn without_unreadable_fields<T: DeserializeOwned>(json: &Value) -> Result<T, String> {
    let mut json = Cow::Borrowed(json);
    let mut removed = 0;
    loop {
        let error = match serde_path_to_error::deserialize(&*json) {
            Ok(object) => return Ok(object),
            Err(error) => error,
        };
        if removed == MAX_UNREADABLE_FIELDS || remove(json.to_mut(), error.path()).is_none() {
            return Err(format!("{:.200}", error.to_string()));
        }
        log::debug!("ignored an unreadable field: {error}");
        removed += 1;
    }
}

/// Removes the value at `path` and returns it. Returns `None` if the path is empty or leads nowhere.
fn remove(json: &mut Value, path: &Path) -> Option<Value> {
    let mut segments = path.iter();
    let last = segments.next_back()?;
    let parent = segments.try_fold(json, |value, segment| match segment {
        Segment::Map { key } => value.get_mut(key),
        Segment::Seq { index } => value.get_mut(index),
        _ => None,
    })?;
    match (parent, last) {
        (Value::Object(map), Segment::Map { key }) => map.remove(key),
        (Value::Array(list), Segment::Seq { index }) if *index < list.len() => Some(list.remove(*index)),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_the_selected_fields_are_kept_and_count_against_the_allowance() {
        let fields = Only(&[("a", All), ("list", Only(&[("name", All)]))]);
        let whole =
            json!({ "a": [null, true, -1, 0.5], "b": [{}, {}], "list": [{ "name": "x", "env": [{}] }] });
        let read = |objects, values| {
            let allowance = Allowance::new(objects, values);
            (fields.read(&whole, &allowance).ok(), allowance.is_exceeded())
        };
        assert_eq!(read(2, 9), (Some(json!({ "a": whole["a"], "list": [{ "name": "x" }] })), false));
        assert_eq!([read(1, 9), read(2, 8)], [(None, true), (None, true)]);
    }
}
