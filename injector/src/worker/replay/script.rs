//! Turns a trace into calls to the driver. Each kernel in the trace becomes a copy of `spin.ptx` that runs for the
//! recorded time.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::CString;
use std::time::Duration;

use aliquot_simulator::Nanos;
use aliquot_simulator::trace::{Action, Call, Trace};
use anyhow::{Context, Result, ensure};

use super::pauses::Pauses;
use crate::worker::cuda::{Cuda, Failure, Handle, out_value};
use crate::worker::kernels;
use crate::worker::session::Session;
use crate::worker::spin::PTX;

/// A trace may have only this many different kernels, because a real driver has to compile each of them.
const MAX_FUNCTIONS: usize = 4096;
/// A trace does not say which graph was launched. Launches whose times are within this ratio count as one graph.
const SAME_GRAPH_RATIO: f64 = 1.05;
/// A launch took this long on the host where the traces were recorded. It is subtracted from each pause, because the
/// replay's own launch takes that time again.
const RECORDED_LAUNCH: Nanos = 4400;
/// Every copy and fill moves this much. A trace has no sizes, and nearly all real transfers are of a few words.
const TRANSFER_BYTES: usize = 256;

/// Describes one call to the driver.
enum Operation {
    Launch { function: Handle, blocks: u32, threads: u32, rounds: u64 },
    Graph(Handle),
    Copy,
    Fill,
    Read,
    Wait,
}

/// Holds the calls of one training step, or of one request to a server.
pub struct Step {
    /// The calls, each with the pause that comes before it.
    operations: Vec<(Duration, Operation)>,
    /// The recorded time of the step's kernels and graphs.
    pub card_time: Duration,
}

/// Holds a trace whose kernels and graphs are loaded on the card, ready to be played.
pub struct Script {
    pub steps: Vec<Step>,
    stream: Handle,
    buffer: u64,
}

impl Script {
    /// Loads the trace's kernels and graphs, and sizes each to take its recorded time on this card.
    pub fn new(session: &mut Session, trace: &Trace) -> Result<Self> {
        let functions = load_functions(&session.cuda, trace)?;
        let rounds_per_nanosecond = kernels::rounds_per_second(session)? / 1e9;
        let rounds = |time: Nanos| (time as f64 * rounds_per_nanosecond).round() as u64;
        let (kernel, cuda) = (session.kernel()?, &session.cuda);
        let mut graphs = BTreeMap::new();
        for alike in group_graphs(trace) {
            let mean = alike.iter().sum::<Nanos>() / alike.len() as Nanos;
            let executable = kernel.capture_graph(cuda, rounds(mean), 1)?;
            graphs.extend(alike.into_iter().map(|time| (time, executable)));
        }

        let operation = |call: &Call| match call.action {
            Action::Kernel { function, blocks, threads } => Operation::Launch {
                function: functions[&function],
                blocks,
                threads,
                rounds: rounds(call.card),
            },
            Action::Graph => Operation::Graph(graphs[&call.card]),
            Action::Copy => Operation::Copy,
            Action::Fill => Operation::Fill,
            Action::Read => Operation::Read,
            Action::Wait => Operation::Wait,
        };
        let pause = |call: &Call| Duration::from_nanos(call.host.saturating_sub(RECORDED_LAUNCH));
        let is_compute = |call: &&Call| matches!(call.action, Action::Kernel { .. } | Action::Graph);
        let step = |calls: &[Call]| Step {
            operations: calls.iter().map(|call| (pause(call), operation(call))).collect(),
            card_time: Duration::from_nanos(calls.iter().filter(is_compute).map(|call| call.card).sum()),
        };
        Ok(Self {
            steps: trace.steps().map(step).collect(),
            // The stream is a blocking one, so that a copy to the host waits for the work on it.
            stream: out_value(|stream| cuda.cuStreamCreate(stream, 0))?,
            buffer: out_value(|address| cuda.cuMemAlloc_v2(address, 2 * TRANSFER_BYTES as u64))?,
        })
    }

    /// Makes the calls of one step, and returns when the card has finished them.
    pub fn play(&self, cuda: &Cuda, step: &Step, pauses: &mut Pauses) -> Result<(), Failure> {
        let Self { stream, buffer, .. } = *self;
        for (pause, operation) in &step.operations {
            pauses.pause(*pause);
            match *operation {
                Operation::Launch { function, blocks, threads, rounds } => {
                    cuda.cuLaunchKernel(function, blocks, 1, 1, threads, 1, 1, 0, stream, &[&rounds], 0)
                }
                Operation::Graph(executable) => cuda.cuGraphLaunch(executable, stream),
                Operation::Copy => {
                    cuda.cuMemcpyDtoDAsync_v2(buffer + TRANSFER_BYTES as u64, buffer, TRANSFER_BYTES, stream)
                }
                Operation::Fill => cuda.cuMemsetD8Async(buffer, 0, TRANSFER_BYTES, stream),
                Operation::Read => cuda.cuMemcpyDtoH_v2(&mut 0, buffer, size_of::<u32>()),
                Operation::Wait => cuda.cuStreamSynchronize(stream),
            }?;
        }
        match step.operations.last() {
            Some((_, Operation::Wait)) => Ok(()),
            _ => cuda.cuStreamSynchronize(stream),
        }
    }
}

/// Loads a separate function for each of the trace's kernels, because the limiter keeps an estimate for each
/// function. Returns the functions by the trace's numbers.
fn load_functions(cuda: &Cuda, trace: &Trace) -> Result<BTreeMap<u32, Handle>> {
    let number =
        |call: &Call| if let Action::Kernel { function, .. } = call.action { Some(function) } else { None };
    let numbers: BTreeSet<_> = trace.calls.iter().filter_map(number).collect();
    ensure!(
        numbers.len() <= MAX_FUNCTIONS,
        "the trace has {} different kernels, and at most {MAX_FUNCTIONS} can be replayed",
        numbers.len()
    );
    let (head, body) =
        PTX.trim_end_matches('\0').split_once(".visible .entry spin").context("spin.ptx has no kernel")?;
    let entries: String =
        numbers.iter().map(|number| format!(".visible .entry spin_{number}{body}")).collect();
    let image = CString::new(format!("{head}{entries}"))?;
    let module = out_value(|module| cuda.cuModuleLoadData(module, image.as_ptr()))?;
    let find = |number| {
        let name = CString::new(format!("spin_{number}"))?;
        Ok((number, out_value(|function| cuda.cuModuleGetFunction(function, module, name.as_ptr()))?))
    };
    numbers.into_iter().map(find).collect()
}

/// Groups the times of the trace's graph launches. Each group stands for one graph.
fn group_graphs(trace: &Trace) -> Vec<Vec<Nanos>> {
    let launches = trace.calls.iter().filter(|call| call.action == Action::Graph);
    let mut times: Vec<_> = launches.map(|call| call.card).collect();
    times.sort_unstable();
    let mut groups = Vec::<Vec<Nanos>>::new();
    for time in times {
        match groups.last_mut() {
            Some(group) if time as f64 <= group[0] as f64 * SAME_GRAPH_RATIO => group.push(time),
            _ => groups.push(vec![time]),
        }
    }
    groups
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn launches_of_nearly_equal_length_count_as_one_graph() {
        let calls = [1040, 300, 1000, 1080, 300].map(|card| Call { host: 0, card, action: Action::Graph });
        assert_eq!(
            group_graphs(&Trace { calls: calls.into() }),
            [vec![300, 300], vec![1000, 1040], vec![1080]]
        );
        assert_eq!(group_graphs(&Trace::built_in("llm_graph").unwrap()).len(), 1);
    }
}
