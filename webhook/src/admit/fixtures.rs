//! What the tests of admission have in common.

use aliquot_cluster::{Card, Room};
use clap::Parser;
use serde_json::{Value, json};

use super::{Admitted, Surroundings};
use crate::node::Node;
use crate::refusal::Refusal;
use crate::request::Namespace;
use crate::rules::Rules;

pub fn rules(flags: &str) -> Rules {
    crate::Options::parse_from(
        ["webhook", "--image=aliquot:test"].into_iter().chain(flags.split_whitespace()),
    )
    .rules
}

pub fn pod_with(annotations: Value, spec: Value) -> Value {
    json!({ "kind": "Pod", "metadata": { "name": "p", "annotations": annotations }, "spec": spec })
}

pub fn annotated(annotations: Value) -> Value {
    pod_with(annotations, json!({ "containers": [{ "name": "trainer" }, { "name": "server" }] }))
}

pub fn with_limits(annotations: Value, limits: Value) -> Value {
    pod_with(annotations, json!({ "containers": [{ "name": "trainer", "resources": { "limits": limits } }] }))
}

/// A cluster with two A10 cards of 20000 MiB on the node `small`, and an A100 of 80000 on `large`.
pub struct World {
    pub rules: Rules,
    pub nodes: Vec<Node>,
    pub namespace: Namespace,
}

impl World {
    pub fn new(flags: &str) -> Self {
        let node = |name: &str, model: &str, usable_mib, count| {
            let room = Room { memory_mib: usable_mib, cores: 100, seats: 50 };
            let card =
                |index| Card { uuid: format!("GPU-{name}{index}"), model: model.into(), usable_mib, room };
            Node { name: name.into(), labels: json!({ "size": name }), cards: (0..count).map(card).collect() }
        };
        let nodes =
            vec![node("small", "NVIDIA A10", 20000, 2), node("large", "NVIDIA A100-SXM4-80GB", 80000, 1)];
        Self { rules: rules(flags), nodes, namespace: Namespace::default() }
    }

    pub fn in_namespace(self, annotations: Value, labels: Value) -> Self {
        let namespace =
            json!({ "metadata": { "name": "team", "annotations": annotations, "labels": labels } });
        Self { namespace: Namespace::from_json(&namespace), ..self }
    }

    pub fn within<T>(&self, decide: impl FnOnce(Surroundings) -> T) -> T {
        decide(Surroundings { nodes: &Vec::from_iter(&self.nodes), namespace: &self.namespace })
    }

    /// Also checks that a second pass, which the API server may ask for, changes nothing.
    #[track_caller]
    pub fn admit(&self, pod: Value) -> Result<Admitted, Refusal> {
        let once = self.within(|around| super::admit(pod, &self.rules, around))?;
        let twice = self.within(|around| super::admit(once.pod.clone(), &self.rules, around)).unwrap();
        assert_eq!((&twice.pod, &twice.template), (&once.pod, &once.template));
        Ok(once)
    }

    #[track_caller]
    pub fn refusal(&self, pod: Value) -> String {
        self.admit(pod).unwrap_err().to_string()
    }
}

/// Each tenant's policy, as "name memory cores" and then any priority.
pub fn policies(pod: &Value) -> Vec<String> {
    let describe = |container: &Value| {
        let name = crate::pod::name_of(container);
        let policy = pod["metadata"]["annotations"][crate::marks::policy_key(name)].as_str()?;
        let policy: Value = serde_json::from_str(policy).unwrap();
        let part = |key: &str| policy[key].as_str().unwrap_or("-");
        let priority = policy["priority"].as_str().map(|it| format!(" {it}")).unwrap_or_default();
        Some(format!("{name} {} {}{priority}", part("memory"), part("cores")))
    };
    crate::pod::containers(pod).filter_map(describe).collect()
}
