//! Follows a page as a reader would: types its commands into one shell, and compares what they print.
//!
//! The words after a code block's opening fence say what is done with it. Readers do not see them.
//!
//! | Fence | Treatment |
//! | --- | --- |
//! | `sh` | The block is run, and each command must succeed. |
//! | `console` | Each line that starts with `$ ` is run, and must print the lines below it. |
//! | `console live` | The same, but measurements may differ, and a command is repeated until its output matches. |
//! | `sh untested`, and other languages | The block is not run. The page must say so. |
//!
//! In the output that a page shows, a line of `...` stands for any lines.

use std::fs;
use std::io::Write;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use ld_preload_tests::{repository, without_test_variables};
use regex::Regex;
use rustix::process::{Pid, Signal, kill_process_group};

use super::markdown::CodeBlock;

/// The longest that a command may take. Some commands build, and may have to wait for another build.
const COMMAND_TIMEOUT: Duration = Duration::from_secs(1200);
/// How long a live command is repeated before its output counts as wrong.
const LIVE_TIMEOUT: Duration = Duration::from_secs(90);
const POLL_INTERVAL: Duration = Duration::from_millis(50);

/// A Bash session in the root of the repository. Dropping it kills everything that it has started.
pub struct Terminal<'a> {
    bash: Child,
    dir: tempfile::TempDir,
    commands_run: usize,
    while_waiting: Box<dyn FnMut() + 'a>,
}

impl<'a> Terminal<'a> {
    /// Starts the shell. `while_waiting` is called again and again while any command runs.
    pub fn open(while_waiting: impl FnMut() + 'a) -> Self {
        let dir = tempfile::tempdir().unwrap();
        let mut bash = Command::new("bash");
        bash.current_dir(repository()).stdin(Stdio::piped()).process_group(0);
        // Keep the page's runs and temporary files apart from the user's own.
        bash.env("ALIQUOT_HOME", dir.path().join("home")).env("TMPDIR", dir.path());
        let bash = without_test_variables(&mut bash).spawn().unwrap();
        let mut terminal = Self { bash, dir, commands_run: 0, while_waiting: Box::new(while_waiting) };
        // The trap ends background jobs if the test itself is killed, which closes the shell's input.
        terminal.run("set -o pipefail; trap 'kill $(jobs -p)' EXIT");
        terminal
    }

    /// Runs the commands of these blocks in order, and fails at the first that does not do as its page says.
    pub fn follow<'b>(&mut self, blocks: impl IntoIterator<Item = &'b CodeBlock>) {
        let before = self.commands_run;
        for block in blocks {
            match block.info.as_str() {
                "sh" => commands(&block.text).iter().for_each(|command| self.run(command)),
                "console" => examples(&block.text).for_each(|(command, shown)| self.check(command, shown)),
                "console live" => {
                    examples(&block.text).for_each(|(command, shown)| self.check_live(command, shown));
                }
                "sh untested" | "yaml" => {}
                other => panic!("a code block is marked {other:?}, which this test does not know"),
            }
        }
        assert!(self.commands_run > before, "the page has no commands");
    }

    /// Runs a command that must succeed.
    pub fn run(&mut self, command: &str) {
        let (has_succeeded, printed) = self.execute(command);
        assert!(has_succeeded, "`{command}` failed:\n{printed}");
    }

    fn check(&mut self, command: &str, shown: &str) {
        let (_, printed) = self.execute(command);
        assert!(matches(shown, &printed), "`{command}` printed:\n{printed}\nThe page shows:\n{shown}");
    }

    fn check_live(&mut self, command: &str, shown: &str) {
        let deadline = Instant::now() + LIVE_TIMEOUT;
        loop {
            let (_, printed) = self.execute(command);
            if matches(&without_measurements(shown), &without_measurements(&printed)) {
                return;
            }
            assert!(Instant::now() < deadline, "`{command}` printed:\n{printed}\nThe page shows:\n{shown}");
        }
    }

    /// Returns whether the command succeeded, and what it wrote to standard output and standard error.
    fn execute(&mut self, command: &str) -> (bool, String) {
        self.commands_run += 1;
        let [output, status] =
            ["output", "status"].map(|name| self.dir.path().join(format!("{name}-{}", self.commands_run)));
        let input = self.bash.stdin.as_mut().unwrap();
        writeln!(input, "{{ {command}\n}} </dev/null >{output:?} 2>&1; echo $? >{status:?}").unwrap();

        let deadline = Instant::now() + COMMAND_TIMEOUT;
        loop {
            sleep(POLL_INTERVAL);
            (self.while_waiting)();
            if let Some(code) = fs::read_to_string(&status).ok().filter(|code| code.ends_with('\n')) {
                let printed = fs::read_to_string(&output).unwrap();
                println!("$ {command}\n{printed}");
                return (code == "0\n", printed);
            }
            assert!(self.bash.try_wait().unwrap().is_none(), "the shell ended at `{command}`");
            assert!(Instant::now() < deadline, "`{command}` did not end");
        }
    }
}

impl Drop for Terminal<'_> {
    fn drop(&mut self) {
        let _ = kill_process_group(Pid::from_child(&self.bash), Signal::KILL);
        let _ = self.bash.wait();
    }
}

/// Splits a script into its commands. A command continues after a line that ends in a backslash.
fn commands(script: &str) -> Vec<String> {
    script.replace("\\\n", "").lines().map(str::to_owned).collect()
}

/// Splits a transcript into pairs of a command and the output that is shown for it.
fn examples(transcript: &str) -> impl Iterator<Item = (&str, &str)> {
    let transcript = transcript.strip_prefix("$ ").expect("a transcript starts with a command");
    transcript.split("\n$ ").map(|example| example.split_once('\n').unwrap_or((example, "")))
}

/// Says whether `printed` is what a page shows. The widths of spaces may differ.
fn matches(shown: &str, printed: &str) -> bool {
    let words = |line: &str| Vec::from_iter(line.split_whitespace()).join(" ") + "\n";
    let pattern = |line: &str| if line == "..." { "(?:.*\n)*".into() } else { regex::escape(&words(line)) };
    let whole = format!("^{}$", String::from_iter(shown.trim_end().lines().map(pattern)));
    Regex::new(&whole).unwrap().is_match(&String::from_iter(printed.trim_end().lines().map(words)))
}

/// Replaces the figures that differ from run to run. Sizes and shares are exact, and stay.
fn without_measurements(text: &str) -> String {
    let measurements = [
        // A bar.
        (r"\[[#.]+\]|[█░]+", "BAR"),
        // A tenant's use of its cores in `top`, and then its throttling. An idle tenant's 0% does not match.
        (r"\b[1-9]\d*% / (\d+%) +\d+%", "N% / $1 N%"),
        // A card's readings, the card time in the demo, and a time at the end of a row, such as a pod's age.
        (r"\d+(% busy| °C| W\b)", "N$1"),
        (r"\d+\.\d%", "N%"),
        (r"(?m) (\d+ ?(min|m|s))+$", " TIME"),
    ];
    measurements.into_iter().fold(text.to_owned(), |text, (pattern, replacement)| {
        Regex::new(pattern).unwrap().replace_all(&text, replacement).into_owned()
    })
}
