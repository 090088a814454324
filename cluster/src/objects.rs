//! Reads the fields of Kubernetes objects that both the webhook and the agent need, and that the types of
//! `k8s-openapi` leave optional or unparsed. aliquot's own annotations are read by the types that they hold.

use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use kube::api::ObjectMeta;

/// Returns the value of an object's annotation.
pub fn annotation<'a>(metadata: &'a ObjectMeta, key: &str) -> Option<&'a str> {
    metadata.annotations.as_ref()?.get(key).map(String::as_str)
}

/// Returns the value of an object's label.
pub fn label<'a>(metadata: &'a ObjectMeta, key: &str) -> Option<&'a str> {
    metadata.labels.as_ref()?.get(key).map(String::as_str)
}

/// Returns whether a pod has succeeded or failed, so that none of its containers will run again.
pub fn has_finished(pod: &Pod) -> bool {
    let phase = pod.status.as_ref().and_then(|status| status.phase.as_deref());
    matches!(phase, Some("Succeeded" | "Failed"))
}

/// Returns the number that a quantity such as `8k`, `4Gi` or `250m` stands for, or `None` if it is malformed.
pub fn quantity(Quantity(text): &Quantity) -> Option<f64> {
    // Each suffix in a list stands for the next power of the list's base.
    let strip_suffix = |suffixes: &[&str], base: f64| {
        let mut powers = suffixes.iter().zip(1..);
        powers.find_map(|(suffix, power)| Some((text.strip_suffix(suffix)?, base.powi(power))))
    };
    let (digits, scale) = strip_suffix(&["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"], 1024.0)
        .or_else(|| strip_suffix(&["k", "M", "G", "T", "P", "E"], 1000.0))
        .or_else(|| strip_suffix(&["m", "u", "n"], 0.001))
        .unwrap_or((text, 1.0));
    digits.parse::<f64>().ok().map(|number| number * scale).filter(|number| number.is_finite())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quantities_are_read_as_the_api_server_prints_them() {
        let read =
            ["8k", "4Ki", "250m", "1e3", "7", "inf", "8x"].map(|text| quantity(&Quantity(text.into())));
        assert_eq!(read, [Some(8000.0), Some(4096.0), Some(0.25), Some(1000.0), Some(7.0), None, None]);
    }
}
