//! `aliquot set` changes the share of a run while it runs.

use std::process::{Command, Stdio};

use ld_preload_tests::*;

fn set(machine: &TestMachine, words: &str) -> Command {
    machine.aliquot(&format!("set {words}"))
}

#[test]
fn a_raise_reaches_the_same_process_if_the_card_has_room_and_a_cut_leaves_nothing_free() {
    let machine = TestMachine::new("");
    let mut client = machine.run("--name client --memory 2Gi").with_context();
    let _twin = machine.run("--name twin --memory 2Gi").with_context();
    client.allocate("linear", 1236 * MIB).unwrap();
    let mut unmanaged = machine.tenant("").cuda();
    let taken = unmanaged.allocate("linear", 5000 * MIB);

    // The raise can take neither the twin's share nor the memory that the unmanaged process holds.
    assert_refused(&mut set(&machine, "client --memory 10Gi"), "all but 8908Mi");
    unmanaged.free(taken);
    assert_eq!(
        stdout_of(&mut set(&machine, "client --memory 10Gi")),
        "client now has memory 10Gi, no cores limit\n"
    );
    within(RESIZE_DEADLINE, client.pid(), "the raise has arrived", || {
        client.allocate("linear", 8000 * MIB).is_some()
    });
    assert_refused(&mut set(&machine, "twin --memory 50%"), "all but 5716Mi");

    stdout_of(&mut set(&machine, "client --memory 1Gi"));
    within(RESIZE_DEADLINE, client.pid(), "the cut has arrived", || client.ok("info") == [1024 * MIB, 0, 0]);
    assert_eq!((client.allocate("linear", MIB), machine.process(&client).memory_bytes), (None, 9536 * MIB));
}

#[test]
fn cores_are_booked_on_the_cards_that_a_run_uses_and_racing_raises_cannot_both_win() {
    let machine = TestMachine::new("--cards 16Gi,16Gi");
    let mut runs = ["a", "b", "elsewhere"].map(|name| machine.run(&format!("--name {name} --cores 30")));
    runs.iter_mut().for_each(|run| _ = run.ok("pid"));
    assert_refused(&mut set(&machine, "a --cores 70"), "all but 40%");
    for (run, card) in runs.iter_mut().zip([0, 0, 1]) {
        run.ok("init");
        run.ok(&format!("context {card}"));
    }
    let racers = ["a", "b"].map(|name| {
        set(&machine, &format!("{name} --cores 70"))
            .stderr(Stdio::null())
            .stdout(Stdio::null())
            .spawn()
            .unwrap()
    });
    assert_eq!(racers.map(|mut racer| racer.wait().unwrap().success()).iter().filter(|&&won| won).count(), 1);
    assert!(stdout_of(&mut set(&machine, "elsewhere --cores 100")).contains("cores 100%"));
    assert!(
        stdout_of(&mut set(&machine, "elsewhere --cores none --memory 1Gi"))
            .contains("memory 1Gi, no cores limit")
    );
}

#[test]
fn a_tenant_can_cut_its_share_and_cannot_raise_it_even_with_its_variables_gone() {
    let machine = TestMachine::new("");
    let inside = |words: &str| {
        let mut command = machine.aliquot("run --name me --memory 2Gi --cores 30 -- sh -c");
        command
            .arg(format!("env -u ALIQUOT_POLICY -u LD_PRELOAD \"$0\" set me {words} || exit"))
            .arg(release_binary("aliquot"));
        command
    };
    for raise in [
        "--memory 3Gi",
        "--memory 90%",
        "--memory none",
        "--memory 1Gi --cores 31",
        "--burst",
        "--priority high",
    ] {
        assert_refused(&mut inside(raise), "cannot be raised from inside");
    }
    assert!(stdout_of(&mut inside("--memory 1Gi")).contains("memory 1Gi, cores 30%"));
}

#[test]
fn a_name_belongs_to_one_live_run_and_mistakes_are_explained() {
    let machine = TestMachine::new("");
    let (mut named, mut unnamed) = (machine.run("--name job --cores 30"), machine.run("--cores 30"));
    let pid = [&mut named, &mut unnamed].map(|run| run.ok("pid")[0])[1];
    for (words, cause) in [
        ("run --name job --cores 30 -- true", "job is still going"),
        ("run --name ../job --cores 30 -- true", "a name starts with a letter"),
        ("set jbo --cores 20", "those with a name are job"),
        ("set job --cores none --burst", "needs a cores share"),
        ("set job", "--memory"),
        ("set job --memory 4096", "\"4096Mi\""),
    ] {
        assert_refused(&mut machine.aliquot(words), cause);
    }
    let changed = stdout_of(&mut set(&machine, &format!("probe-{pid} --burst --priority low")));
    assert!(changed.contains("cores 30%, burst, low priority"), "{changed}");
    drop(named);
    assert_refused(&mut set(&machine, "job --cores 20"), "no run of yours");
    stdout_of(&mut machine.aliquot("run --name job --cores 30 -- true"));
}
