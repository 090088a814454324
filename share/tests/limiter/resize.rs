//! A running process follows a change of its share.

use aliquot_share::limiter::{LimiterConfig, Qos, TokenBucket};
use aliquot_share::time::*;

use crate::world::{Hardware, Load, World};

/// Changes the first process's share, as the shim does when it has read a new policy.
fn set_cores(world: &mut World, cores: u32) {
    let process = &mut world.processes[0];
    // The ledger has a separate token bucket for each value of the share.
    let bucket = TokenBucket::new(Box::leak(Box::default()), cores.to_string().parse().unwrap());
    process.limiter.unwrap().reconfigure(LimiterConfig {
        is_booked: true,
        buckets: vec![bucket],
        qos: Qos::default(),
        record: &process.file.record,
        extension: Some(&process.file.extension),
        is_traced: false,
    });
    process.recalls += 1;
}

#[test]
fn a_new_share_holds_after_half_a_second_and_does_not_oscillate() {
    for (length, batch) in [(100 * MICROSECOND, 0), (MILLISECOND, 10), (4 * MILLISECOND, 1)] {
        let load = Load::kernels(length, batch);
        let mut world = World::new(Hardware::H200, &[load.at(50)], 0);
        world.run(SECOND);
        for cores in [20, 80, 5, 50] {
            set_cores(&mut world, cores);
            world.run(500 * MILLISECOND);
            let received = Vec::from_iter((0..15).map(|_| world.run(200 * MILLISECOND)[0]));
            assert!(
                received.iter().all(|percent| (percent - f64::from(cores)).abs() <= 3.0),
                "{} at {cores} cores: {received:.1?}",
                load.name
            );
        }
    }
}
