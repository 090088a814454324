//! Tests of effective limits, on processes whose root is a temporary folder.

use std::fs;
use std::path::{Path, PathBuf};

use super::*;
use crate::model::{Bytes, Cores, Priority, Uuid};

const CARD: CardFacts = CardFacts { uuid: Uuid(1), index: Some(0), total: Bytes::from_mib(16384) };
const CONTAINER_POLICY: &str = "root/etc/aliquot/policy.json";
const WITH_BOARD: (&str, &str) = ("ALIQUOT_BOARD", "/board");

/// Describes a process with these variables. Each policy is a path below its `/proc` folder, and its fields.
fn process(policies: &[(&str, &str)], variables: &[(&str, &str)]) -> (tempfile::TempDir, ProcessEnv) {
    let dir = tempfile::tempdir().unwrap();
    for (path, fields) in policies {
        let path = dir.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, format!(r#"{{"version":1{fields}}}"#)).unwrap();
    }
    let variables = variables.iter().map(|&(name, value)| (name.into(), value.into())).collect();
    let env = ProcessEnv::new(variables, Some(dir.path().to_owned()));
    (dir, env)
}

/// Returns the QoS of a process in nested runs with these policies, outermost first.
fn qos(policies: &[&str], variables: &[(&str, &str)]) -> Qos {
    let files: Vec<_> = ["root/0", "root/1"].into_iter().zip(policies.iter().copied()).collect();
    let list = ["/0", "/1"][..policies.len()].join(":");
    let (_dir, env) = process(&files, &[variables, &[("ALIQUOT_POLICY", &list)]].concat());
    env.sources().unwrap().on_card(CARD).qos
}

fn cores(text: &str) -> Cores {
    text.parse().unwrap()
}

#[test]
fn every_source_applies_and_the_tightest_cap_wins() {
    let (_dir, env) = process(
        &[(CONTAINER_POLICY, r#","memory":"50%","cores":"100""#), ("cwd/inner", r#","cores":"40""#)],
        &[("ALIQUOT_POLICY", ":inner:"), ("ALIQUOT_MEMORY", "12Gi"), ("CUDA_DEVICE_SM_LIMIT_0", "20")],
    );
    assert_eq!(env.policy_paths(), [Path::new("/etc/aliquot/policy.json"), Path::new("inner")]);

    let sources = env.sources().unwrap();
    let limits = sources.on_card(CARD);
    assert!(env.is_container() && sources.is_tenant() && sources.needs_card_index());
    assert_eq!((limits.cap, limits.is_denied), (Some(Bytes::from_mib(8192)), false));
    assert_eq!(limits.cores, [cores("20"), cores("40")].into());

    let larger_card = CardFacts { index: Some(1), total: Bytes::from_mib(81920), ..CARD };
    assert_eq!(sources.on_card(larger_card).cap, Some(Bytes::from_mib(12288)));
    assert_eq!(sources.tightest_cores(larger_card.index), Some(cores("40")));
}

#[test]
fn a_card_that_one_policy_leaves_out_is_denied() {
    let only_second = r#","cards":{"GPU-00000000-0000-0000-0000-000000000002":"1Gi"}"#;
    let (_dir, env) =
        process(&[(CONTAINER_POLICY, only_second), ("root/inner", "")], &[("ALIQUOT_POLICY", "/inner")]);
    let sources = env.sources().unwrap();
    assert!(sources.on_card(CARD).is_denied);
    assert!(!sources.on_card(CardFacts { uuid: Uuid(2), ..CARD }).is_denied);
}

#[test]
fn the_limiter_is_needed_only_for_a_ceiling_a_floor_or_a_priority() {
    for (fields, variables, is_needed) in [
        (r#","memory":"1Gi""#, &[WITH_BOARD][..], false),
        (r#","cores":"100""#, &[], false),
        (r#","cores":"100""#, &[WITH_BOARD], true),
        (r#","cores":"99""#, &[], true),
        (r#","priority":"high""#, &[WITH_BOARD], true),
    ] {
        let (_dir, env) = process(&[(CONTAINER_POLICY, fields)], variables);
        assert_eq!(env.sources().unwrap().on_card(CARD).is_time_limited(), is_needed, "{fields}");
    }
}

#[test]
fn only_the_outermost_source_books_cores() {
    let booked = |policies: &[(&str, &str)], variables: &[(&str, &str)]| {
        process(policies, variables).1.sources().unwrap().booked_cores(Some(0))
    };
    let (inner, with_inner) = (("root/inner", r#","cores":"20""#), ("ALIQUOT_POLICY", "/inner"));
    let variable = ("CUDA_DEVICE_SM_LIMIT", "10");
    assert_eq!(booked(&[(CONTAINER_POLICY, r#","cores":"30""#), inner], &[with_inner]), Some(cores("30")));
    assert_eq!(booked(&[(CONTAINER_POLICY, ""), inner], &[with_inner, variable]), None);
    assert_eq!(booked(&[], &[variable]), Some(cores("10")));
}

#[test]
fn a_container_that_booked_no_cores_gets_no_floor_or_priority_from_its_ceiling_or_its_variables() {
    let ceiling = ("root/etc/aliquot/ceiling.json", r#","cores":"40""#);
    let own_policy = ("root/mine", r#","cores":"90","burst":true,"priority":"high""#);
    let variables = [
        WITH_BOARD,
        ("ALIQUOT_POLICY", "/mine"),
        ("ALIQUOT_CORES", "90"),
        ("CUDA_DEVICE_SM_LIMIT", "90"),
        ("CUDA_TASK_PRIORITY", "0"),
        ("GPU_CORE_UTILIZATION_POLICY", "default"),
    ];
    let (_dir, env) = process(&[(CONTAINER_POLICY, ""), ceiling, own_policy], &variables);
    let limits = env.sources().unwrap().on_card(CARD);
    assert_eq!((limits.is_booked, limits.qos), (false, Qos::default()));
    assert_eq!(limits.cores.first(), Some(&cores("40")));
}

#[test]
fn an_inner_source_can_lower_the_priority_but_not_raise_it() {
    let (high, low) = (r#","priority":"high""#, r#","priority":"low""#);
    for (policies, hami_priority, expected) in [
        (&[high, ""][..], "", Priority::High),
        (&["", high], "", Priority::Normal),
        (&[high, low], "", Priority::Low),
        (&[high], "1", Priority::Low),
        (&[""], "0", Priority::Normal),
        (&[], "0", Priority::High),
    ] {
        let found = qos(policies, &[WITH_BOARD, ("CUDA_TASK_PRIORITY", hami_priority)]).priority;
        assert_eq!(found, expected, "{policies:?} {hami_priority}");
    }
}

#[test]
fn a_burst_needs_the_consent_of_every_source_that_limits_cores() {
    let (bursting, strict) = (r#","cores":"30","burst":true"#, r#","cores":"50""#);
    assert!(qos(&[bursting, r#","memory":"1Gi""#], &[WITH_BOARD]).burst);
    assert!(!qos(&[strict, bursting], &[WITH_BOARD]).burst);
    assert!(!qos(&[bursting], &[WITH_BOARD, ("ALIQUOT_CORES", "20")]).burst);
    assert!(!qos(&[bursting], &[WITH_BOARD, ("GPU_CORE_UTILIZATION_POLICY", "force")]).burst);
    assert!(!qos(&[""], &[WITH_BOARD]).burst);
}

#[test]
fn burst_and_priority_have_no_effect_without_a_shared_board() {
    let (dir, env) = process(&[(CONTAINER_POLICY, r#","cores":"30","burst":true,"priority":"low""#)], &[]);
    let requested = Qos { burst: true, priority: Priority::Low };
    let sources = env.sources().unwrap();
    assert_eq!((sources.qos(), sources.requested_qos()), (Qos::default(), requested));
    assert_eq!(env.board(), Some("/dev/aliquot".into()));

    fs::create_dir_all(dir.path().join("root/dev/aliquot-board")).unwrap();
    assert_eq!(env.sources().unwrap().qos(), requested);
    assert_eq!(env.board(), Some("/dev/aliquot-board".into()));
}

#[test]
fn a_container_cannot_choose_its_ledger() {
    let ledger = |policies, variables| process(policies, variables).1.ledger().ok();
    let named = [("ALIQUOT_LEDGER", "/mine"), ("CUDA_DEVICE_SM_LIMIT", "30")];
    assert_eq!(ledger(&[(CONTAINER_POLICY, "")], &named), Some(PathBuf::from("/dev/aliquot/ledger")));
    assert_eq!(ledger(&[], &named), Some("/mine".into()));
    assert_eq!(ledger(&[], &named[1..]), Some("/tmp/cudevshr.cache.aliquot".into()));
    assert_eq!(ledger(&[], &[("ALIQUOT_POLICY", "/policy"), ("CUDA_DEVICE_SM_LIMIT", "30")]), None);
    assert_eq!(ledger(&[], &[("ALIQUOT_LEDGER", ""), ("ALIQUOT_CORES", "30")]), None);
}

#[test]
fn a_process_with_no_source_is_no_tenant_and_a_missing_policy_is_an_error() {
    let (_dir, env) = process(&[], &[("ALIQUOT_POLICY", "")]);
    let sources = env.sources().unwrap();
    assert!(!sources.is_tenant() && !sources.needs_card_index() && !env.is_container());
    assert_eq!(env.board(), None);

    let (_dir, env) = process(&[], &[("ALIQUOT_POLICY", "/gone")]);
    let message = env.sources().unwrap_err().to_string();
    assert!(message.starts_with("cannot read the policy /gone: No such file"), "{message}");
}
