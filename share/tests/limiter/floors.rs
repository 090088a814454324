//! A booked share is a floor, and tenants with no booking divide what is left.

use aliquot_share::Priority;
use aliquot_share::time::*;

use crate::world::{Hardware, Load, Program, World};

const US: Nanos = MICROSECOND;
const MS: Nanos = MILLISECOND;
const H200: Hardware = Hardware::H200;
const STEP: Nanos = 50 * MS;

fn unbooked(load: &Load) -> Program {
    load.at(100)
}

/// What one process got in each step of a run, in points of the card's time.
struct Series(Vec<f64>);

impl Series {
    fn mean(&self) -> f64 {
        self.0.iter().sum::<f64>() / self.0.len() as f64
    }

    fn worst_second(&self) -> f64 {
        let seconds = self.0.windows((SECOND / STEP) as usize);
        seconds.map(|steps| steps.iter().sum::<f64>() / steps.len() as f64).fold(f64::MAX, f64::min)
    }
}

/// Runs for `span`, and returns the card time of each process.
fn record(world: &mut World, span: Nanos) -> Vec<Series> {
    let mut series = Vec::from_iter(world.processes.iter().map(|_| Series(Vec::new())));
    for _ in 0..span / STEP {
        series.iter_mut().zip(world.run(STEP)).for_each(|(series, received)| series.0.push(received));
    }
    series
}

/// Returns what a program gets on a card of its own, which is the most that its floor can give it.
fn alone(program: &Program) -> f64 {
    let mut world = World::new(H200, &[Program { starts: 0, tenant: None, ..program.clone() }], 0);
    world.run(SECOND);
    world.run(2 * SECOND)[0].min(program.cores.into())
}

/// Runs a booked program, and lets its neighbours join after a second. Returns the three seconds from then on.
fn beside(booked: &Program, neighbours: &[Program]) -> (Vec<Series>, World) {
    let late = neighbours.iter().map(|neighbour| Program { starts: SECOND, ..neighbour.clone() });
    let mut world = World::new(H200, &Vec::from_iter([booked.clone()].into_iter().chain(late)), 0);
    world.run(SECOND);
    (record(&mut world, 3 * SECOND), world)
}

/// Returns the points of the last three seconds that a process reports as missed.
fn missed(world: &World, process: usize) -> f64 {
    100.0 * world.processes[process].limiter.unwrap().take_missed() as f64 / (3 * SECOND) as f64
}

/// Checks that each booked program gets its floor within 3 points in every second, and reports no miss.
#[track_caller]
fn assert_floors(booked: &[Program], neighbours: &[Vec<Program>]) {
    let mut misses = Vec::new();
    for booked in booked {
        let due = alone(booked);
        for neighbours in neighbours {
            let (series, world) = beside(booked, neighbours);
            let (worst, missed) = (series[0].worst_second(), missed(&world, 0));
            if worst < due - 3.0 || missed > 3.0 {
                let (own, count, other) = (&booked.load.name, neighbours.len(), &neighbours[0].load.name);
                misses.push(format!(
                    "{own} beside {count} of {other}: {worst:.1} for {due:.1}, missed {missed:.1}"
                ));
            }
        }
    }
    assert!(misses.is_empty(), "{misses:#?}");
}

fn floods() -> Vec<Vec<Program>> {
    let [short, medium, long] =
        [(100 * US, 0), (MS, 10), (10 * MS, 0)].map(|(length, batch)| Load::kernels(length, batch));
    vec![vec![unbooked(&short); 2], vec![unbooked(&medium); 8], vec![unbooked(&long); 2]]
}

#[test]
fn a_booked_tenant_gets_its_floor_in_every_second_beside_unbooked_ones() {
    let loads = [(100 * US, 0), (100 * US, 1), (MS, 1), (10 * MS, 1)]
        .map(|(length, batch)| Load::kernels(length, batch));
    assert_floors(&Vec::from_iter(loads.iter().flat_map(|load| [load.at(20), load.at(70)])), &floods());
}

#[test]
fn a_real_model_gets_its_floor_beside_unbooked_tenants() {
    let models = [("gpt_train", 40), ("llm_graph", 70), ("llm_eager", 20)];
    assert_floors(&models.map(|(name, cores)| Load::trace(name).at(cores)), &floods()[2..]);
}

#[test]
fn a_burst_and_a_booking_of_the_whole_card_are_floors_too() {
    let load = Load::kernels(MS, 0);
    let booked = [Program { burst: true, ..load.at(70) }, Program { is_booked: true, ..load.at(100) }];
    assert_floors(&booked, &[vec![unbooked(&Load::kernels(MS, 10)); 2]]);
}

#[test]
fn a_limit_that_a_tenant_sets_itself_is_no_booking() {
    let load = Load::kernels(MS, 10);
    assert_floors(&[load.at(70)], &[vec![Program { is_booked: false, ..load.at(90) }; 2]]);
}

#[test]
fn high_priority_takes_nobody_below_their_booking() {
    let load = Load::kernels(MS, 10);
    let booked = [30, 70].map(|cores| {
        [Priority::Normal, Priority::Low].map(|priority| Program { priority, ..load.at(cores) })
    });
    let high = |program| vec![Program { priority: Priority::High, ..program }];
    let neighbours = [high(unbooked(&load)), high(load.at(25)), high(Program { burst: true, ..load.at(10) })];
    assert_floors(booked.as_flattened(), &neighbours);
}

#[test]
fn a_neighbour_with_many_processes_takes_nobody_below_their_booking() {
    let load = Load::kernels(MS, 10);
    let process = Program { tenant: Some(1), ..load.at(25) };
    let variants = [
        process.clone(),
        Program { burst: true, ..process.clone() },
        Program { priority: Priority::High, ..process },
    ];
    assert_floors(&[load.at(70)], &variants.map(|process| vec![process; 6]));
}

#[test]
fn a_booked_tenant_with_several_processes_gets_one_floor() {
    let load = Load::kernels(MS, 10);
    let programs = [vec![Program { tenant: Some(0), ..load.at(70) }; 3], vec![unbooked(&load); 4]].concat();
    let mut world = World::new(H200, &programs, 0);
    world.run(SECOND);
    let received = world.run(3 * SECOND);
    let [booked, rest] = [&received[..3], &received[3..]].map(|part| part.iter().sum::<f64>());
    assert!((booked - 70.0).abs() < 2.0 && rest > 22.0, "{received:.1?}");
}

#[test]
fn unbooked_tenants_divide_what_is_left() {
    let load = Load::kernels(MS, 10);
    let (series, _) = beside(&load.at(60), &vec![unbooked(&load); 3]);
    let received = Vec::from_iter(series.iter().map(Series::mean));
    let left: f64 = received[1..].iter().sum();
    assert!(
        left > 34.0 && received[1..].iter().all(|part| (part - left / 3.0).abs() < 1.5),
        "{received:.1?}"
    );
}

#[test]
fn unbooked_tenants_are_never_throttled_while_nobody_is_short() {
    let light = Program { pause: Some(50 * MS), ..Load::kernels(MS, 5).at(30) };
    for booked in [
        Load::kernels(100 * US, 0).at(20),
        Load::kernels(MS, 1).at(20),
        Load::kernels(10 * MS, 1).at(20),
        light,
    ] {
        let flood = Load::kernels(MS, 0);
        let (series, world) = beside(&booked, &[unbooked(&flood)]);
        let unmanaged = beside(&booked, &[flood.at(0)]).0[1].mean();
        assert_eq!(world.processes[1].throttled, 0, "beside {}", booked.load.name);
        assert!(
            series[1].mean() > unmanaged - 3.0,
            "{}: {} for {unmanaged}",
            booked.load.name,
            series[1].mean()
        );
    }
}

#[test]
fn among_unbooked_tenants_high_priority_is_the_last_to_yield() {
    let load = Load::kernels(MS, 10);
    let (series, _) =
        beside(&load.at(40), &[unbooked(&load), Program { priority: Priority::High, ..unbooked(&load) }]);
    let received = Vec::from_iter(series.iter().map(Series::mean));
    assert!(received[0] > 37.0 && received[2] > 2.0 * received[1], "{received:.1?}");
}

#[test]
fn on_an_overbooked_card_all_fall_short_in_proportion_and_say_so() {
    let load = Load::kernels(MS, 10);
    let tenant = |index, cores, processes| {
        vec![Program { tenant: Some(index), is_booked: true, ..load.at(cores) }; processes]
    };
    let high =
        Vec::from_iter(tenant(1, 60, 1).into_iter().map(|it| Program { priority: Priority::High, ..it }));
    let mut misses = Vec::new();
    for (first, second) in [
        (tenant(0, 80, 1), tenant(1, 40, 1)),
        (tenant(0, 100, 1), tenant(1, 50, 1)),
        (tenant(0, 70, 1), tenant(1, 70, 4)),
        (tenant(0, 90, 1), high),
    ] {
        let booked = [first[0].cores, second[0].cores].map(f64::from);
        let mut world = World::new(H200, &[first, second, vec![unbooked(&load)]].concat(), 0);
        world.run(3 * SECOND);
        missed(&world, 0);
        let received = world.run(3 * SECOND);
        let (rest, missed) = (received[received.len() - 1], missed(&world, 0));
        let total = received.iter().sum::<f64>() - rest;
        let due = total * booked[0] / (booked[0] + booked[1]);
        let is_reported = (missed - (booked[0] - received[0])).abs() < 5.0;
        if total < 88.0 || (received[0] - due).abs() > 3.0 || !is_reported || !(0.1..3.0).contains(&rest) {
            misses.push(format!("{booked:?}: {received:.1?}, missed {missed:.1}"));
        }
    }
    assert!(misses.is_empty(), "{misses:#?}");
}

#[test]
fn time_that_an_unmanaged_process_takes_is_reported_as_missed() {
    let mut misses = Vec::new();
    for load in [Load::kernels(100 * US, 0), Load::kernels(MS, 1), Load::kernels(10 * MS, 1)] {
        for (cores, count) in [(70, 1), (70, 2), (20, 1)] {
            let programs = [vec![load.at(cores)], vec![Load::kernels(MS, 0).at(0); count]].concat();
            let mut world = World::new(H200, &programs, 0);
            world.run(2 * SECOND);
            missed(&world, 0);
            let (received, missed) = (world.run(3 * SECOND)[0], missed(&world, 0));
            if (missed - (f64::from(cores) - received).max(0.0)).abs() > 8.0 {
                misses.push(format!(
                    "{} beside {count}: {received:.1} for {cores}, missed {missed:.1}",
                    load.name
                ));
            }
        }
    }
    assert!(misses.is_empty(), "{misses:#?}");
}
