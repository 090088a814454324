//! Tests of pods that were written for HAMi, Volcano or KAI.

use aliquot_cluster::Booking;
use serde_json::{Value, json};

use super::fixtures::*;

const FLAGS: &str = "--mode=dra --write-resources --compatibility --retired-scheduler=kai-scheduler";

/// Admits a pod, and describes its policy, its number of cards, and whether it has them to itself.
fn meaning(cluster: &TestCluster, annotations: Value, limits: Value) -> String {
    let pod = cluster.admit(with_limits(annotations, limits)).unwrap().pod;
    let limits = &pod["spec"]["containers"][0]["resources"]["limits"];
    assert!(keys(limits).all(|key| key.starts_with("aliquot.dev/")), "{limits}");
    let alone = if pod["metadata"]["annotations"]["aliquot.dev/exclusive"] == "true" { " alone" } else { "" };
    format!("{} x{}{alone}", policies(&pod).concat(), limits["aliquot.dev/gpu"].as_str().unwrap())
}

#[test]
fn resources_mean_what_they_mean_to_hami_and_volcano() {
    for (limits, expected) in [
        (json!({ "nvidia.com/gpu": "1" }), "100% 100% x1 alone"),
        (
            json!({ "nvidia.com/gpu": "2", "nvidia.com/gpumem": "3k", "nvidia.com/gpucores": "30" }),
            "3000Mi 30% low x2",
        ),
        (json!({ "nvidia.com/gpumem": "4Ki", "nvidia.com/gpumem-percentage": "10" }), "4Gi - low x1"),
        (
            json!({ "nvidia.com/gpumem": "0", "nvidia.com/gpumem-percentage": "50", "nvidia.com/priority": "0" }),
            "50% - high x1",
        ),
        (json!({ "nvidia.com/gpumem": "1000", "nvidia.com/gpucores": "150" }), "1000Mi 100% x1 alone"),
        (json!({ "nvidia.com/gpucores": "0" }), "100% - low x1"),
        (
            json!({ "volcano.sh/vgpu-number": "2", "volcano.sh/vgpu-memory": "3000", "volcano.sh/vgpu-cores": "50" }),
            "3000Mi 50% x2",
        ),
        (json!({ "volcano.sh/vgpu-number": "1", "volcano.sh/vgpu-memory-percentage": "25" }), "25% - x1"),
    ] {
        assert_eq!(meaning(&TestCluster::new(FLAGS), json!({}), limits), format!("trainer {expected}"));
    }
    let renamed = TestCluster::new(&format!("{FLAGS} --hami-memory=a.b/vram --hami-memory-factor=1024"));
    assert_eq!(meaning(&renamed, json!({}), json!({ "a.b/vram": "8" })), "trainer 8Gi - low x1");
    let ours = json!({ "aliquot.dev/memory": "1Gi" });
    assert_eq!(meaning(&TestCluster::new(FLAGS), ours, json!({ "nvidia.com/gpu": "1" })), "trainer 1Gi - x1");
}

#[test]
fn containers_that_each_take_a_whole_card_from_hami_get_one_each() {
    let container = |name| json!({ "name": name, "resources": { "limits": { "nvidia.com/gpu": "1" } } });
    let pod = pod_with(json!({}), json!({ "containers": [container("a"), container("b")] }));
    let admitted = TestCluster::new(FLAGS).admit(pod).unwrap();
    let booking =
        Booking::from_metadata(&serde_json::from_value(admitted.pod["metadata"].clone()).unwrap()).unwrap();
    assert_eq!(Vec::from_iter(booking.tenants.iter().map(|tenant| tenant.slots())), [0..1, 1..2]);
    assert!(
        admitted.warnings.iter().all(|warning| warning.contains("is charged as")),
        "{:?}",
        admitted.warnings
    );
}

#[test]
fn annotations_mean_what_they_mean_to_kai() {
    let cluster = TestCluster::new(FLAGS);
    assert_eq!(
        meaning(&cluster, json!({ "gpu-memory": "2000", "gpu-fraction-num-devices": "2" }), json!({})),
        "trainer 2000Mi - x2"
    );

    let mut pod = annotated(json!({ "gpu-fraction": "0.29", "gpu-fraction-container-name": "server" }));
    pod["spec"]["schedulerName"] = "kai-scheduler".into();
    let pod = cluster.admit(pod).unwrap().pod;
    assert_eq!(policies(&pod), ["server 29% -"]);
    assert_eq!(pod["spec"]["containers"][1]["env"][0], json!({ "name": "GPU_PORTION", "value": "0.29" }));
    assert_eq!(pod["spec"]["schedulerName"], "default-scheduler");
}

#[test]
fn hamis_lists_choose_cards_by_substring_and_uuid() {
    let charge = |key: &str, list| {
        let pod = with_limits(json!({ key: list }), json!({ "nvidia.com/gpumem-percentage": "10" }));
        TestCluster::new(FLAGS).admit(pod).unwrap().limits()["aliquot.dev/memory-mib"].clone()
    };
    assert_eq!(charge("nvidia.com/use-gputype", "V100,a10"), "8000");
    assert_eq!(charge("nvidia.com/nouse-gputype", "a100"), "2000");
    assert_eq!(charge("nvidia.com/use-gpuuuid", "GPU-small1"), "2000");
    assert_eq!(charge("nvidia.com/nouse-gpuuuid", "GPU-large0"), "2000");
}

#[test]
fn a_setting_with_no_equivalent_gets_a_warning() {
    let annotations = json!({
        "nvidia.com/numa-bind": "true", "nvidia.com/vgpu-mode": "mig", "volcano.sh/vgpu-mode": "mig",
        "hami.io/node-scheduler-policy": "spread", "hami.io/gpu-scheduler-policy": "topology-aware",
    });
    let mut pod = with_limits(annotations.clone(), json!({ "nvidia.com/gpumem": "1000" }));
    pod["metadata"]["labels"] = json!({ "kai.scheduler/queue": "a" });
    pod["spec"]["containers"][0]["env"] = json!([{ "name": "CUDA_DISABLE_CONTROL", "value": "true" }]);
    let warnings = TestCluster::new(FLAGS).admit(pod).unwrap().warnings.concat();
    for key in keys(&annotations).chain(["kai.scheduler/queue", "CUDA_DISABLE_CONTROL"]) {
        assert!(warnings.contains(key), "{key}: {warnings}");
    }
}

#[test]
fn a_pod_is_left_alone_without_the_compatibility_flag_or_with_hamis_label() {
    let mut pod = with_limits(json!({}), json!({ "nvidia.com/gpu": "1", "nvidia.com/gpumem": "1000" }));
    assert_eq!(TestCluster::new("--mode=dra").admit(pod.clone()).unwrap().pod, pod);
    let ignoring = json!({ "hami.io/webhook": "ignore" });
    assert_eq!(
        TestCluster::new(FLAGS).in_namespace(json!({}), ignoring.clone()).admit(pod.clone()).unwrap().pod,
        pod
    );
    pod["metadata"]["labels"] = ignoring;
    assert_eq!(TestCluster::new(FLAGS).admit(pod.clone()).unwrap().pod, pod);
}

#[test]
fn an_impossible_or_contradictory_request_is_refused() {
    for (annotations, limits, part) in [
        (json!({ "gpu-fraction": "1.5" }), json!({}), "between 0 and 1"),
        (json!({ "gpu-fraction": "0" }), json!({}), "between 0 and 1"),
        (json!({ "gpu-memory": "2Gi" }), json!({}), "count of MiB"),
        (json!({ "gpu-memory": "100", "gpu-fraction-container-name": "traner" }), json!({}), "\"trainer\""),
        (json!({}), json!({ "nvidia.com/gpumem": "8Gi" }), "write \"8192\""),
        (json!({}), json!({ "nvidia.com/gpumem-percentage": "130" }), "more than the whole card"),
        (json!({ "aliquot.dev/memory": "1Gi" }), json!({ "nvidia.com/gpumem": "2000" }), "disagrees"),
    ] {
        let message = TestCluster::new(FLAGS).refusal(with_limits(annotations, limits));
        assert!(message.contains(part), "{part}: {message}");
    }
}
