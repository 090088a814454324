//! Tenants get their shares of the card's time.

use aliquot_share::time::*;

use crate::cases::*;
use crate::judge::judge;
use crate::world::{Hardware, Load, Pids, Program, Samples, World};

const US: Nanos = MICROSECOND;
const MS: Nanos = MILLISECOND;
const H200: Hardware = Hardware::H200;
const NO_BOARD: Hardware = Hardware { has_board: false, ..H200 };

#[track_caller]
fn assert_shares(hardware: Hardware, points: f64, cases: impl IntoIterator<Item = Case>) {
    let verdicts =
        Vec::from_iter(cases.into_iter().zip(0..).map(|(case, seed)| judge(hardware, &case, seed)));
    let misses = Vec::from_iter(verdicts.iter().filter(|it| it.miss > points).map(|it| &it.description));
    assert!(!verdicts.is_empty() && misses.is_empty(), "on {hardware:?}:\n{misses:#?}");
}

fn random_lengths(name: &str, batch: usize, mut length: impl FnMut(&mut fastrand::Rng) -> Nanos) -> Load {
    let mut random = fastrand::Rng::with_seed(3);
    Load::of(name.into(), (0..200).map(|_| (1, length(&mut random))), batch)
}

fn varying_kernels() -> Vec<Load> {
    let loads = [0, 1].map(|batch| {
        [
            random_lengths("20 to 200us", batch, |random| random.u64(20 * US..200 * US)),
            random_lengths("0.1 to 20ms", batch, |random| random.u64(100 * US..20 * MS)),
            random_lengths(
                "rarely 5ms",
                batch,
                |random| if random.u8(..20) == 0 { 5 * MS } else { 100 * US },
            ),
        ]
    });
    loads.concat()
}

#[test]
fn alone_every_kernel_gets_its_share() {
    assert_shares(H200, 2.0, alone(&[traces(), synthetic(), varying_kernels()].concat()));
}

#[test]
fn launches_that_overlap_on_several_streams_are_paid_for_once() {
    let loads = [20 * US, 150 * US, MS, 20 * MS]
        .map(|length| [Load::kernels(length, 0).on_streams(2), Load::kernels(length, 8).on_streams(4)]);
    assert_shares(H200, 2.0, alone(loads.as_flattened()));
}

#[test]
fn nvml_corrects_events_whose_bias_differs_from_an_h200s() {
    let loads = [Load::kernels(5 * US, 0), Load::kernels(20 * US, 1)];
    for (gap, event, launch_call) in [(0, 0, 1000), (1500, 4000, 4400)] {
        assert_shares(Hardware { gap, event, launch_call, ..H200 }, 2.0, alone(&loads));
    }
}

#[test]
fn a_driver_without_events_is_limited_by_the_cards_utilisation() {
    let loads = [Load::kernels(100 * US, 10), Load::kernels(MS, 1), Load::trace("gpt_train")];
    assert_shares(Hardware { has_events: false, ..H200 }, 5.0, loads.iter().map(|load| vec![load.at(30)]));
}

#[test]
fn a_kernel_with_ever_new_grids_starts_at_once_and_gets_its_share() {
    let new_grids = |length| Load::of("new grids".into(), (1..50_000).map(|blocks| (blocks, length)), 0);
    assert_shares(H200, 2.0, alone(&[new_grids(50 * US), new_grids(20 * MS)]));
    let start = World::new(H200, &[new_grids(50 * US).at(90)], 0).run(100 * MS);
    assert!(start[0] > 89.0, "{start:?}");
}

/// The short and the long product have one grid, and only the kernel before each tells them apart.
#[test]
fn one_grid_that_hides_two_sizes_is_charged_for_both_with_no_board() {
    let mixture = Load::of("mixture".into(), [(2, 5 * US), (132, 40 * US), (3, 5 * US), (132, 900 * US)], 0);
    assert_shares(NO_BOARD, 2.0, [vec![mixture.at(30), Load::kernels(100 * US, 0).at(50)]]);
}

#[test]
fn a_kernel_that_grows_a_hundredfold_is_paid_for() {
    for (short, launches, batch) in [(50 * US, 6000, 0), (3 * US, 100_000, 0), (3 * US, 100_000, 1)] {
        let lengths = [vec![(1, short); launches], vec![(1, 5 * MS); 10_000]].concat();
        let mut world = World::new(H200, &[Load::of("growing".into(), lengths, batch).at(30)], 0);
        let received = world.run(80 * SECOND)[0];
        // A full queue of the grown kernel runs for 5 s before it is charged, and earns no tokens meanwhile.
        let least = 30.0 * (80.0 - 5.5) / 80.0;
        assert!((least..31.0).contains(&received), "{short}/{batch}: {received}");
    }
}

/// A program warms its kernel up with no work, and the first real launches of all tenants then collide.
#[test]
fn tenants_that_start_together_are_not_charged_for_each_other() {
    let load = Load::of("warmed up".into(), [vec![(1, US); 3], vec![(1, 50 * MS); 1000]].concat(), 4);
    let mut world = World::new(H200, &[10, 15, 25, 40].map(|cores| load.at(cores)), 0);
    world.run(2 * SECOND);
    let received = world.run(6 * SECOND);
    assert!(
        received.iter().zip([10.0, 15.0, 25.0, 40.0]).all(|(got, asked)| (got - asked).abs() < 3.0),
        "{received:?}"
    );
}

#[test]
fn kernels_of_seconds_with_ever_new_grids_are_paid_for_in_full() {
    let load = Load::of("new grids".into(), (1..1000).map(|blocks| (blocks, 2 * SECOND)), 1);
    let received = World::new(H200, &[load.at(30)], 0).run(200 * SECOND)[0];
    assert!((received - 30.0).abs() < 2.0, "{received}");
}

#[test]
fn a_greedy_tenant_that_pauses_costs_its_neighbour_nothing() {
    let pausing = Program { pause: Some(2 * SECOND), ..Load::kernels(MS, 300).at(50) };
    let mut world = World::new(H200, &[pausing, Load::kernels(MS, 0).at(40)], 0);
    let received = world.run(10 * SECOND)[1];
    assert!((received - 40.0).abs() < 1.5, "{received}");
}

#[test]
fn a_kernel_that_never_ends_does_not_keep_its_turn() {
    let programs = [Load::kernels(1000 * SECOND, 1).at(50), Load::kernels(MS, 0).at(30)];
    let mut world = World::new(H200, &programs, 0);
    world.run(2 * SECOND);
    let received = world.run(4 * SECOND)[1];
    assert!((received - 30.0).abs() < 3.0, "{received}");
}

#[test]
fn every_pair_of_real_models_gets_its_shares() {
    let fit = pairs(&traces()).into_iter().filter(|case| case[0].cores + case[1].cores < 100);
    assert_shares(H200, 3.0, fit);
}

#[test]
fn up_to_eight_tenants_with_unlike_kernels_each_get_their_share() {
    assert_shares(H200, 3.0, groups_of_tenants(&synthetic()).into_iter().skip(1).step_by(2));
}

#[test]
fn kernels_whose_length_depends_on_their_data_get_their_share_on_a_contended_card() {
    assert_shares(
        H200,
        3.0,
        varying_kernels().iter().map(|load| vec![load.at(30), Load::kernels(MS, 10).at(50)]),
    );
}

#[test]
fn shares_hold_whatever_the_slice_and_the_switch() {
    let loads = [Load::kernels(100 * US, 0), Load::kernels(50 * MS, 0), Load::kernels(10 * MS, 1)];
    #[rustfmt::skip]
    let cards = [
        (500 * US, 0), (500 * US, 300 * US), (MS, 150 * US), (5 * MS, 500 * US), (10 * MS, 150 * US),
        (30 * MS, 150 * US),
    ];
    for (slice, switch) in cards {
        let groups = [&[25, 65][..], &[10, 15, 25, 40]];
        let cases = loads
            .iter()
            .flat_map(|load| groups.map(|shares| Vec::from_iter(shares.iter().map(|&it| load.at(it)))));
        assert_shares(Hardware { slice, switch, ..H200 }, 3.0, cases);
    }
}

#[test]
fn real_models_get_their_shares_whatever_the_slice() {
    let [trainer, products, decoder] = ["gpt_train", "matmul", "llm_graph"].map(Load::trace);
    for slice in [500 * US, MS, 5 * MS, 10 * MS] {
        let cases = [vec![trainer.at(25), products.at(60)], vec![decoder.at(30), products.at(40)]];
        assert_shares(Hardware { slice, ..H200 }, 3.0, cases);
    }
}

#[test]
fn shares_hold_whatever_the_samples_and_their_pids() {
    let [trainer, products] = ["gpt_train", "matmul"].map(Load::trace);
    for samples in [Samples::True, Samples::NameOne, Samples::Missing] {
        for (pids, sample_period) in
            [(Pids::Host, 20 * MS), (Pids::OwnInLists, SECOND), (Pids::Own, 200 * MS)]
        {
            let hardware = Hardware { samples, pids, sample_period, ..H200 };
            assert_shares(hardware, 3.0, [vec![trainer.at(25), products.at(60)]]);
            assert_shares(
                Hardware { has_board: false, ..hardware },
                5.0,
                [vec![trainer.at(25), products.at(60)]],
            );
        }
    }
}

/// Without a quiet window, no timing of such a launch would ever be clean.
#[test]
fn a_launch_longer_than_a_slice_gets_its_share_beside_a_tenant_that_is_never_idle() {
    let light = Load::trace("llm_eager").at(20);
    let cases = [5 * MS, 20 * MS].map(|length| vec![Load::kernels(length, 1).at(60), light.clone()]);
    assert_shares(H200, 2.0, cases.clone());
    let received = World::new(H200, &cases[1], 0).run(10 * SECOND)[1];
    let alone = World::new(H200, &[light], 0).run(10 * SECOND)[0];
    assert!(received > 0.9 * alone, "the pauses cost the light tenant too much: {received} of {alone}");
}

#[test]
fn real_models_that_share_no_board_get_their_shares() {
    assert_shares(NO_BOARD, 5.0, pairs(&traces()));
}

#[test]
fn a_process_with_no_limit_does_not_eat_into_a_share() {
    assert_shares(H200, 5.0, beside_unlimited(&traces()));
    let long = [5 * MS, 50 * MS]
        .map(|length| vec![Load::kernels(length, 1).at(30), Load::kernels(10 * MS, 4).at(0)]);
    assert_shares(H200, 5.0, long);
}

#[test]
fn a_process_with_no_limit_that_comes_later_does_not_spoil_the_estimates() {
    let latecomer = Program { starts: SECOND, ..Load::kernels(10 * MS, 4).at(0) };
    assert_shares(H200, 3.0, traces().iter().map(|load| vec![load.at(30), latecomer.clone()]));
}

#[test]
fn on_a_full_card_all_fall_short_in_proportion() {
    // The trainer takes no turns, and each of its bursts costs the other two switches.
    let programs = [Load::trace("gpt_train").at(30), Load::kernels(MS, 0).at(70)];
    let mut world = World::new(Hardware { switch: 400 * US, ..H200 }, &programs, 0);
    world.run(3 * SECOND);
    let received = world.run(5 * SECOND);
    let part = (received[0] + received[1]) / 100.0;
    assert!(part < 0.92 && (received[0] - 30.0 * part).abs() < 2.0, "{received:?}");
}

#[test]
fn light_tenants_are_not_throttled_for_the_switches_around_them() {
    for hardware in [H200, NO_BOARD, Hardware { stamps_at_once: true, ..NO_BOARD }] {
        let mut world = World::new(hardware, &vec![Load::trace("llm_eager").at(10); 4], 0);
        world.run(2 * SECOND);
        let busy = world.cards[0].busy;
        world.processes.iter_mut().for_each(|process| process.total_wait = 0);
        world.run(3 * SECOND);
        assert!(world.cards[0].busy - busy > 2700 * MS, "the switches should fill the card");
        assert_eq!(Vec::from_iter(world.processes.iter().map(|process| process.total_wait)), [0; 4]);
    }
}

#[test]
fn a_tenants_processes_share_one_bucket() {
    let sibling = |(length, batch)| Program { tenant: Some(0), ..Load::kernels(length, batch).at(40) };
    let mut world = World::new(NO_BOARD, &[(100 * US, 0), (5 * MS, 1), (MS, 0)].map(sibling), 0);
    world.run(SECOND);
    let received = world.run(3 * SECOND);
    assert!(
        (received.iter().sum::<f64>() - 40.0).abs() < 2.0 && received.iter().all(|&it| it > 2.0),
        "{received:?}"
    );
}

#[test]
fn a_tenant_under_its_share_never_waits_once_its_kernel_is_timed() {
    for (length, batch) in [(20 * US, 1000), (MS, 20), (20 * MS, 1)] {
        let light = Program { pause: Some(100 * MS), ..Load::kernels(length, batch).at(25) };
        for programs in [vec![light.clone()], vec![light, Load::kernels(MS, 0).at(50)]] {
            let mut world = World::new(H200, &programs, 0);
            world.run(500 * MS);
            world.processes[0].longest_wait = 0;
            world.run(5 * SECOND);
            assert_eq!(world.processes[0].longest_wait, 0, "{length} among {}", programs.len());
        }
    }
}

#[test]
fn a_tenant_over_its_share_is_slowed_evenly() {
    for length in [20 * US, 100 * US, MS] {
        let mut world = World::new(H200, &[Load::kernels(length, 0).at(30)], 0);
        world.run(SECOND);
        let received = Vec::from_iter((0..60).map(|_| world.run(50 * MS)[0]));
        assert!(received.iter().all(|received| (received - 30.0).abs() < 5.0), "{length}: {received:.0?}");
        assert!(world.processes[0].longest_wait < 8 * MS, "{length}: {}", world.processes[0].longest_wait);
    }
}

#[test]
fn few_launches_of_a_real_model_leave_the_fast_path() {
    for name in ["gpt_train", "bert_varied", "llm_eager"] {
        let mut world = World::new(H200, &[Load::trace(name).at(90)], 0);
        world.run(20 * SECOND);
        let process = &mut world.processes[0];
        let before = process.launches;
        (process.asked, process.timed) = (0, 0);
        world.run(3 * SECOND);
        let process = &world.processes[0];
        let [asked, timed] =
            [process.asked, process.timed].map(|it| it as f64 / (process.launches - before) as f64);
        assert!(asked < 0.06 && timed < 0.01, "{name}: {asked:.4} asked, {timed:.4} were timed");
    }
}

#[test]
fn nvml_is_read_no_more_often_for_more_processes() {
    let calls = |count| {
        let mut world = World::new(H200, &vec![Load::kernels(MS, 0).at(10); count], 0);
        world.run(SECOND);
        world.nvml_calls = 0;
        world.run(4 * SECOND);
        world.nvml_calls
    };
    assert!((15..=20).contains(&calls(1)) && calls(8) <= 20, "{} and {}", calls(1), calls(8));
}

#[test]
fn kernels_that_wait_for_each_other_across_cards_keep_going() {
    let mut slow = Vec::new();
    for (cores, starts) in
        [(10, 10), (30, 30), (30, 60)].into_iter().flat_map(|it| [(it, 0), (it, 5 * SECOND)])
    {
        for (length, is_named_collective) in
            [(200 * US, false), (5 * MS, false), (200 * US, true), (5 * MS, true)]
        {
            let rank = |card: usize, cores| Program {
                card,
                peer: Some(1 - card),
                is_named_collective,
                ..Load::kernels(length, 1).at(cores)
            };
            let mut world = World::new(H200, &[rank(0, cores.0), Program { starts, ..rank(1, cores.1) }], 0);
            world.run(starts + if is_named_collective { 5 * SECOND } else { 40 * SECOND });
            let before = world.processes[0].launches;
            world.run(10 * SECOND);
            let useful =
                100.0 * ((world.processes[0].launches - before) * length) as f64 / (10 * SECOND) as f64;
            if useful < f64::from(cores.0) / 2.0 {
                slow.push(format!("{cores:?} {starts} {length} {is_named_collective}: {useful:.1}"));
            }
        }
    }
    assert!(slow.is_empty(), "{slow:#?}");
}
