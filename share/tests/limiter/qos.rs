//! A burst uses idle time and gives it back, and high priority goes before low.

use aliquot_share::Priority;
use aliquot_share::time::*;

use crate::world::{Hardware, Load, Pids, Program, Samples, World};

const US: Nanos = MICROSECOND;
const MS: Nanos = MILLISECOND;
const H200: Hardware = Hardware::H200;

fn bursting(load: &Load, cores: u32) -> Program {
    Program { burst: true, ..load.at(cores) }
}

/// Returns loads that keep the card busy all the time.
fn card_bound() -> Vec<Load> {
    let kernels =
        [(20 * US, 0), (MS, 1), (MS, 0), (20 * MS, 1)].map(|(length, batch)| Load::kernels(length, batch));
    [kernels.as_slice(), &[Load::trace("matmul")]].concat()
}

#[test]
fn a_burst_holds_an_empty_card_with_no_dips() {
    for (load, pids) in card_bound().iter().zip([Pids::Host, Pids::OwnInLists, Pids::Own].into_iter().cycle())
    {
        let mut world = World::new(Hardware { pids, ..H200 }, &[bursting(load, 30)], 0);
        world.run(200 * MS);
        let received = Vec::from_iter((0..50).map(|_| world.run(100 * MS)[0]));
        assert!(received.iter().all(|&received| received >= 95.0), "{}: {received:.0?}", load.name);
    }
}

/// Runs for a second, and returns the moment from which a process gets at least `least` percent of every `window`.
///
/// The moment is the start of the first window from which all pass. Windows start every 5 ms.
fn moment_of_reaching(world: &mut World, process: usize, least: f64, window: Nanos) -> Nanos {
    const STEP: Nanos = 5 * MS;
    let steps = Vec::from_iter((0..SECOND / STEP).map(|_| world.run(STEP)[process]));
    let falls_short = |steps: &[f64]| steps.iter().sum::<f64>() < least * steps.len() as f64;
    steps.windows((window / STEP) as usize).rposition(falls_short).map_or(0, |last| (last as u64 + 1) * STEP)
}

#[test]
fn a_burst_gives_the_card_back_within_200_ms_and_keeps_its_floor() {
    let (loads, mut misses) = (card_bound(), Vec::new());
    for (own, others) in loads.iter().flat_map(|own| loads.iter().map(move |others| (own, others))) {
        for burst in [false, true] {
            let neighbour = Program { starts: SECOND, burst, ..others.at(65) };
            let mut world = World::new(H200, &[bursting(own, 30), neighbour], 0);
            world.run(SECOND);
            // Equal time slices would give the neighbour 47%, so a window of two rounds passes even if its first 70
            // ms are still shared equally. It must therefore start by 130 ms. Long kernels stretch the rounds and
            // make the figure swing, so they get a longer window, which must start by 200 ms.
            let has_long_kernels = own.longest().max(others.longest()) > 10 * MS;
            let (window, latest) = if has_long_kernels { (200 * MS, 200 * MS) } else { (120 * MS, 130 * MS) };
            let moment = moment_of_reaching(&mut world, 1, 55.0, window);
            let later = world.run(3 * SECOND);
            if moment > latest || later[0] < 29.0 || later[1] < 63.0 {
                let (own, others) = (&own.name, &others.name);
                misses.push(format!("{own} beside {others} {burst}: after {moment} ns, then {later:.0?}"));
            }
        }
    }
    assert!(misses.is_empty(), "{misses:#?}");
}

#[test]
fn a_burst_takes_what_a_neighbour_leaves() {
    let periodic = Program { pause: Some(50 * MS), ..Load::kernels(MS, 10).at(70) };
    for neighbour in [Load::kernels(100 * US, 0).at(20), Load::kernels(10 * MS, 1).at(20), periodic] {
        // Each tenant is in a container of its own, so its neighbour's samples have a PID that it does not know.
        for pids in [Pids::Host, Pids::OwnInLists, Pids::Own] {
            let programs = [bursting(&Load::kernels(MS, 0), 30), neighbour.clone()];
            let mut world = World::new(Hardware { pids, samples: Samples::True, ..H200 }, &programs, 0);
            world.run(SECOND);
            let received = world.run(3 * SECOND);
            assert!(
                received[0] > 70.0 && (received[1] - 20.0).abs() < 2.0,
                "{}: {received:?}",
                neighbour.load.name
            );
        }
    }
}

#[test]
fn a_burst_takes_nothing_from_a_process_with_no_limit() {
    for pids in [Pids::Host, Pids::OwnInLists, Pids::Own] {
        let load = Load::kernels(MS, 20);
        let mut world = World::new(Hardware { pids, ..H200 }, &[bursting(&load, 10), load.at(0)], 0);
        world.run(2 * SECOND);
        let received = world.run(10 * SECOND);
        assert!((received[0] - 10.0).abs() < 5.0, "{pids:?}: {received:?}");
    }
}

/// Returns the p99 latency of the first program, which is a server, and the work of each program.
fn serve(programs: &[Program]) -> (Nanos, Vec<f64>) {
    let mut world = World::new(H200, programs, 0);
    world.run(SECOND);
    world.processes[0].latencies.clear();
    let received = world.run(10 * SECOND);
    let latencies = &mut world.processes[0].latencies;
    latencies.sort();
    (latencies[latencies.len() * 99 / 100], received)
}

/// At worst, a request arrives while the card is switching to the trainer. It then waits for that switch, for one
/// kernel, and for the switch back.
#[test]
fn a_server_of_high_priority_keeps_its_latency_beside_a_trainer_of_low() {
    let (decoder, mut misses) = (Load::kernels(1200 * US, 1), Vec::new());
    for (server, pause, trainer) in [
        (decoder.clone(), 6667 * US, Load::trace("gpt_train")),
        (decoder.clone(), 6667 * US, Load::trace("bert_varied")),
        (decoder, 6667 * US, Load::kernels(50 * US, 0)),
        (Load::kernels(MS, 10), 33 * MS, Load::kernels(500 * US, 50)),
        (Load::kernels(50 * US, 200), 33 * MS, Load::kernels(50 * US, 0)),
    ] {
        // Half of the servers have booked a share, and the trainer never has.
        let cores = if pause > 10 * MS { 100 } else { 50 };
        let server =
            Program { pause: Some(pause), is_random: true, priority: Priority::High, ..server.at(cores) };
        let low = Program { priority: Priority::Low, ..trainer.at(100) };
        let (solo, (beside, received)) = (serve(std::slice::from_ref(&server)).0, serve(&[server, low]));
        let trainer_alone = World::new(H200, &[trainer.at(0)], 0).run(SECOND)[0];
        let of_idle_time = received[1] / trainer_alone / (1.0 - received[0] / 100.0);
        println!("{}: p99 of {beside} for {solo}, and {of_idle_time:.2} of the idle time", trainer.name);
        if beside > solo + (solo / 10).max(2 * H200.switch + 50 * US) || of_idle_time < 0.6 {
            misses.push(trainer.name);
        }
    }
    assert!(misses.is_empty(), "{misses:?}");
}

#[test]
fn a_tenant_of_high_priority_cannot_shut_one_of_low_out() {
    let load = Load::kernels(100 * US, 0);
    let programs = [Priority::High, Priority::Low].map(|priority| Program { priority, ..load.at(100) });
    let received = World::new(H200, &programs, 0).run(4 * SECOND);
    assert!((2.0..12.0).contains(&received[1]), "{received:?}");
}
