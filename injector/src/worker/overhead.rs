//! Measures how long a driver call keeps the calling thread. `check` compares these times with and without the shim.

use std::time::{Duration, Instant};

use super::cuda::{Cuda, Failure, out_value};
use super::session::Session;

const TRIALS: usize = 20;
/// This is fewer than the driver's queue holds, so no launch has to wait for the card.
const LAUNCHES_IN_A_TRIAL: u32 = 256;
const ALLOCATIONS_IN_A_TRIAL: u32 = 20;
const ALLOCATION_BYTES: u64 = 2 << 20;

/// Returns the seconds that one launch of an empty kernel takes.
pub fn time_launch(session: &mut Session) -> Result<f64, Failure> {
    let (kernel, cuda) = (session.kernel()?, &session.cuda);
    seconds_per_call(LAUNCHES_IN_A_TRIAL, || kernel.launch(cuda, 0), || cuda.cuCtxSynchronize())
}

/// Returns the seconds that one allocation and its free take.
pub fn time_allocation(cuda: &Cuda) -> Result<f64, Failure> {
    let allocate_and_free =
        || cuda.cuMemFree_v2(out_value(|address| cuda.cuMemAlloc_v2(address, ALLOCATION_BYTES))?);
    seconds_per_call(ALLOCATIONS_IN_A_TRIAL, allocate_and_free, || Ok(()))
}

/// Returns the mean time of `call` in the fastest of several trials. Noise on the host can only add time, so the
/// fastest trial is the most accurate.
fn seconds_per_call(
    calls_in_a_trial: u32,
    call: impl Fn() -> Result<(), Failure>,
    after_trial: impl Fn() -> Result<(), Failure>,
) -> Result<f64, Failure> {
    let mut fastest = Duration::MAX;
    for _ in 0..TRIALS {
        let began = Instant::now();
        (0..calls_in_a_trial).try_for_each(|_| call())?;
        fastest = fastest.min(began.elapsed());
        after_trial()?;
    }
    Ok(fastest.as_secs_f64() / f64::from(calls_in_a_trial))
}
