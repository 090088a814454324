//! Checks that each retired item still works at its original path, and agrees with its typed replacement.

#![allow(deprecated, reason = "these tests are about the retired items")]

use anyhow::anyhow;
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::api::resource::v1::ResourceClaim;
use kube::api::ListParams;
use kube::runtime::watcher::Config;
use serde_json::{Value, json};

use crate::fake_server::{FakeServer, pod};
use crate::{Booking, Cache, Hold, Key, Room, Stage, Tenant, api, json, names, service};

#[test]
fn json_of_the_wrong_type_counts_as_absent() {
    let (list, map) = (json!(["a"]), json!({ "key": "4Ki" }));
    assert_eq!((json::items(&list).len(), json::items(&map).len()), (1, 0));
    assert_eq!((json::entries(&map).count(), json::entries(&list).count()), (1, 0));
    assert_eq!((json::string(&list[0]), json::string(&list)), ("a", ""));
    assert_eq!([&map["key"], &json!(2), &list].map(json::quantity), [Some(4096.0), Some(2.0), None]);
}

#[test]
fn a_pods_booking_and_hold_are_read_alike_from_json_and_from_types() {
    let booking = Booking::new(vec![Tenant::new("c", Stage::Lasting, Default::default(), 1)], false);
    let hold = Hold { for_pod: "u".into(), priority: 7, node: "n".into(), cards: vec!["a".into()] };
    let annotations =
        json!({ names::BOOKING: json!(booking).to_string(), names::HOLD: json!(hold).to_string() });
    let untyped = json!({ "metadata": { "annotations": annotations } });
    let typed: Pod = serde_json::from_value(untyped.clone()).unwrap();

    let expected = (Some(booking), Some(hold));
    assert_eq!((Booking::of_pod(&untyped), Hold::of_pod(&untyped)), expected);
    assert_eq!((Booking::from_metadata(&typed.metadata), Hold::from_metadata(&typed.metadata)), expected);
}

#[test]
fn a_claims_room_is_read_alike_from_json_and_from_types() {
    let consumed = json!({ "memory": "4Gi", "seats": "1" });
    let results = json!([{ "driver": "other" }, { "driver": names::DRIVER, "consumedCapacity": consumed }]);
    let untyped = json!({ "status": { "allocation": { "devices": { "results": results } } } });
    let typed: ResourceClaim = serde_json::from_value(untyped.clone()).unwrap();

    let expected = [Room { memory_mib: 4096, cores: 0, seats: 1 }];
    assert_eq!(Room::allocated(&untyped).map(|(_, room)| room).collect::<Vec<_>>(), expected);
    assert_eq!(Room::booked_by(&typed).map(|(_, room)| room).collect::<Vec<_>>(), expected);
}

#[test]
fn a_complaint_passes_a_success_on() {
    let mut complaint = service::Complaint::default();
    assert_eq!([complaint.about(Err(anyhow!("no"))), complaint.about(Ok(1))], [None, Some(1)]);
}

#[tokio::test]
async fn objects_are_fetched_listed_and_applied_as_json() {
    let (client, mut server) = FakeServer::start();
    let pods = api::of::<Pod>(&client, Some("team"));
    let mut object = pod("a", "Running");
    object["unknown"] = json!(1);

    let (fetched, request) = tokio::join!(api::get(&pods, "a"), server.answer(object.clone()));
    assert_eq!(request.uri, "/api/v1/namespaces/team/pods/a");
    assert_eq!(fetched.unwrap().unwrap()["unknown"], 1);

    let (stored, request) = tokio::join!(api::apply(&pods, &object, true), server.answer(object.clone()));
    assert!(request.uri.contains("dryRun=All") && request.uri.contains("force=true"), "{}", request.uri);
    assert_eq!(request.body, object);
    assert_eq!(stored.unwrap(), api::to_json(api::from_json(object).unwrap()));

    let mut names = Vec::new();
    let list = api::list(&pods, ListParams::default(), |pod| names.push(pod["metadata"]["name"].clone()));
    let two_pages = async {
        server.answer_list(&[pod("a", "Running")], "more").await;
        server.answer_list(&[pod("b", "Running")], "").await
    };
    let (outcome, request) = tokio::join!(list, two_pages);
    outcome.unwrap();
    assert!(request.uri.contains("continue=more"), "{}", request.uri);
    assert_eq!(names, ["a", "b"]);
}

#[tokio::test]
async fn the_json_cache_follows_whole_objects_or_their_metadata() {
    let key: Key = ("team".into(), "a".into());
    let phase = |pod: Value| Some(pod["status"]["phase"].clone());

    let (client, mut server) = FakeServer::start();
    let cache = Cache::follow::<Pod>(&client, Config::default(), phase);
    server.answer_list(&[pod("a", "Pending")], "").await;
    let mut cache = cache.filled().await;
    assert_eq!(cache.read()[&key], "Pending");
    server.answer_watch("MODIFIED", pod("a", "Running")).await;
    cache.changed().await;
    assert_eq!(cache.read()[&key], "Running");
    server.answer_watch("DELETED", pod("a", "Running")).await;
    cache.changed().await;
    assert!(cache.read().is_empty());

    let (client, mut server) = FakeServer::start();
    let cache = Cache::follow_metadata::<Pod>(&client, Config::default(), phase);
    server.answer_list(&[pod("a", "Pending")], "").await;
    assert_eq!(cache.filled().await.read()[&key], Value::Null);
}
