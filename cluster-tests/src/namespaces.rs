//! The two namespaces that every test cluster has.

/// The tests' pods run in this namespace, which enforces the `restricted` pod security standard.
pub const NAMESPACE: &str = "team";
/// The chart is installed in this namespace.
pub const SYSTEM: &str = "aliquot-system";
