//! Whether a pod could run on a node, apart from its cards. Where that is in doubt, the answer is no.

use std::collections::{BTreeMap, BTreeSet};

use aliquot_cluster::json::{entries, items, quantity, string};
use aliquot_cluster::names::POD_CLAIM;
use serde_json::Value;

use super::victims::{Budget, Occupant};
use crate::node;
use crate::pod::{self, CONTAINER_LISTS, name_of};

const HOST: &str = "kubernetes.io/hostname";
const REQUIRED: &str = "requiredDuringSchedulingIgnoredDuringExecution";

/// A node and the pods on it.
pub struct Place {
    pub node: Value,
    pub pods: Vec<Value>,
}

pub fn without_bulk(mut pod: Value) -> Value {
    pod::map_at(&mut pod, &["metadata"]).remove("managedFields");
    pod::map_at(&mut pod, &[]).remove("status");
    pod
}

/// A demand of the pod's that depends on more than one node.
pub fn unforeseeable(pod: &Value) -> Option<&'static str> {
    let spec = &pod["spec"];
    let is_binding = |constraint: &Value| constraint["whenUnsatisfiable"] == "DoNotSchedule";
    [
        (!items(&spec["affinity"]["podAffinity"][REQUIRED]).is_empty(), "a required pod affinity"),
        (aversions(pod).iter().any(|term| term["topologyKey"] != HOST), "an anti-affinity wider than a node"),
        (items(&spec["topologySpreadConstraints"]).iter().any(is_binding), "a binding spread constraint"),
        (
            items(&spec["resourceClaims"]).iter().any(|claim| name_of(claim) != POD_CLAIM),
            "other resource claims",
        ),
    ]
    .into_iter()
    .find_map(|(has, what)| has.then_some(what))
}

impl Place {
    /// A test of whether `pod` fits once some pods have gone.
    pub fn test_for<'a>(&'a self, pod: &'a Value) -> impl Fn(&[&Occupant]) -> bool + 'a {
        let is_barrier = |taint: &&Value| taint["effect"] != "PreferNoSchedule";
        let mut barriers = items(&self.node["spec"]["taints"]).iter().filter(is_barrier);
        let is_open =
            self.node["spec"]["unschedulable"] != true && barriers.all(|taint| tolerates(pod, taint));
        let staying = self.pods.iter().filter(|it| it["metadata"]["deletionTimestamp"].is_null());
        let others =
            Vec::from_iter(staying.map(|it| (string(&it["metadata"]["uid"]), requests(it), clash(pod, it))));
        let needs = requests(pod);

        move |victims| {
            let left = || others.iter().filter(|(uid, ..)| victims.iter().all(|victim| victim.uid != *uid));
            let has_room = |(&name, &needed): (&&str, &f64)| {
                let taken: f64 = left().filter_map(|(_, requests, _)| requests.get(name)).sum();
                needed == 0.0
                    || taken + needed
                        <= quantity(&self.node["status"]["allocatable"][name]).unwrap_or(0.0) + 1e-6
            };
            is_open && !left().any(|&(.., clashes)| clashes) && needs.iter().all(has_room)
        }
    }

    /// A PodDisruptionBudget as it bears on the pods here.
    pub fn budget(&self, budget: &Value) -> Budget {
        let covers = |pod: &&Value| {
            pod["metadata"]["namespace"] == budget["metadata"]["namespace"]
                && selects(&budget["spec"]["selector"], pod)
        };
        Budget {
            allowed: budget["status"]["disruptionsAllowed"].as_u64().unwrap_or(0) as usize,
            members: self
                .pods
                .iter()
                .filter(covers)
                .map(|pod| string(&pod["metadata"]["uid"]).into())
                .collect(),
        }
    }
}

fn tolerates(pod: &Value, taint: &Value) -> bool {
    items(&pod["spec"]["tolerations"]).iter().any(|toleration| {
        let matches = |key| string(&toleration[key]) == string(&taint[key]);
        ["key", "effect"].into_iter().all(|key| string(&toleration[key]).is_empty() || matches(key))
            && (toleration["operator"] == "Exists" || matches("value"))
    })
}

/// What the scheduler counts for a pod, itself included.
fn requests(pod: &Value) -> BTreeMap<&str, f64> {
    let spec = &pod["spec"];
    let containers = || CONTAINER_LISTS.into_iter().flat_map(|list| items(&spec[list]));
    let amounts =
        containers().chain([spec]).map(|it| &it["resources"]["requests"]).chain([&spec["overhead"]]);
    let total = |name| {
        let (mut lasting, mut peak) = (0.0, 0.0_f64);
        for container in containers() {
            let amount = quantity(&container["resources"]["requests"][name]).unwrap_or(0.0);
            peak = peak.max(lasting + amount);
            lasting += if pod::runs_in_turn(pod, container) { 0.0 } else { amount };
        }
        let own = quantity(&spec["resources"]["requests"][name]).unwrap_or(peak);
        (name, own + quantity(&spec["overhead"][name]).unwrap_or(0.0))
    };
    BTreeSet::from_iter(amounts.flat_map(pod::keys)).into_iter().map(total).chain([("pods", 1.0)]).collect()
}

fn aversions(pod: &Value) -> &[Value] {
    items(&pod["spec"]["affinity"]["podAntiAffinity"][REQUIRED])
}

/// Whether two pods cannot be on one node.
fn clash(a: &Value, b: &Value) -> bool {
    let shuns = |pod: &Value, other: &Value| {
        let namespace = &other["metadata"]["namespace"];
        let is_in_scope = |term: &Value| match items(&term["namespaces"]) {
            _ if term.get("namespaceSelector").is_some() => true,
            [] => pod["metadata"]["namespace"] == *namespace,
            listed => listed.contains(namespace),
        };
        aversions(pod).iter().any(|term| is_in_scope(term) && selects(&term["labelSelector"], other))
    };
    shuns(a, b) || shuns(b, a) || host_ports(a).any(|port| host_ports(b).any(|other| other == port))
}

fn host_ports(pod: &Value) -> impl Iterator<Item = (u64, &Value)> {
    let ports = pod::containers(pod).flat_map(|container| items(&container["ports"]));
    ports.filter_map(|port| Some((port["hostPort"].as_u64().filter(|&it| it > 0)?, &port["protocol"])))
}

fn selects(selector: &Value, pod: &Value) -> bool {
    let labels = &pod["metadata"]["labels"];
    selector.is_object()
        && entries(&selector["matchLabels"]).all(|(key, value)| labels[key] == *value)
        && items(&selector["matchExpressions"])
            .iter()
            .all(|it| node::holds(it, labels[string(&it["key"])].as_str()))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn pod(uid: &str, cpu: &str) -> Value {
        let container = json!({ "name": "main", "resources": { "requests": { "cpu": cpu } } });
        json!({ "metadata": { "uid": uid, "labels": { "app": uid } }, "spec": { "containers": [container] } })
    }

    /// Whether it fits beside `a` and `b`, and whether it does once `a` has gone.
    fn fits(pod: &Value, node_spec: Value) -> [bool; 2] {
        let node = json!({ "spec": node_spec, "status": { "allocatable": { "cpu": "4", "pods": "9" } } });
        let place = Place { node, pods: vec![self::pod("a", "1500m"), self::pod("b", "1")] };
        let test = place.test_for(pod);
        [test(&[]), test(&[&Occupant { uid: "a".into(), ..Occupant::default() }])]
    }

    #[test]
    fn a_pod_needs_the_nodes_other_resources_too() {
        assert_eq!(
            ["1500m", "3", "3001m"].map(|cpu| fits(&pod("p", cpu), json!({}))),
            [[true; 2], [false, true], [false; 2]]
        );
    }

    #[test]
    fn taints_cordons_and_aversions_keep_a_pod_out() {
        let (mut pod, tainted) =
            (pod("p", "1"), json!({ "taints": [{ "key": "gpu", "effect": "NoSchedule" }] }));
        assert_eq!(
            [fits(&pod, tainted.clone()), fits(&pod, json!({ "unschedulable": true }))],
            [[false; 2]; 2]
        );
        pod["spec"]["tolerations"] = json!([{ "key": "gpu", "operator": "Exists" }]);
        assert_eq!(fits(&pod, tainted), [true; 2]);

        let term = |key| json!([{ "topologyKey": key, "labelSelector": { "matchLabels": { "app": "a" } } }]);
        pod["spec"]["affinity"]["podAntiAffinity"][REQUIRED] = term(HOST);
        assert_eq!((fits(&pod, json!({})), unforeseeable(&pod)), ([false, true], None));
        pod["spec"]["affinity"]["podAntiAffinity"][REQUIRED] = term("zone");
        assert!(unforeseeable(&pod).is_some());
    }
}
