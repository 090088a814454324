//! The share: what a user asks for, in annotations, flags or variables.

use super::quantity::{Cores, Memory, Priority};

/// What one tenant may use of each card. A part that is left out is not limited.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Share {
    /// The most memory that the driver may hold for the tenant.
    #[serde(skip_serializing_if = "is_default")]
    pub memory: Option<Memory>,
    /// The tenant's part of the card's time.
    #[serde(skip_serializing_if = "is_default")]
    pub cores: Option<Cores>,
    /// Whether the tenant may exceed `cores` by taking time that others leave idle.
    #[serde(skip_serializing_if = "is_default")]
    pub burst: bool,
    /// Whether the tenant yields to others, or others yield to it.
    #[serde(skip_serializing_if = "is_default")]
    pub priority: Priority,
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
