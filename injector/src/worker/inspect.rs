//! Tests the shim's assumptions about the driver's internals, for `check`. These tests run in a worker, because a
//! wrong assumption could crash the process.

use std::collections::BTreeSet;
use std::ffi::{CString, c_char};
use std::io::ErrorKind;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use libloading::Library;

use super::cuda::{Cuda, base_name, out_value};

/// This identifies NVML's undocumented table of functions, through which `nvidia-smi` lists processes.
const TABLE_ID: [u8; 16] = 0xc4fe3e6c_c98f_6c4e_a327_ee696e12f7c4_u128.to_be_bytes();
/// This is the position in that table of the function that lists compute processes.
const COMPUTE_LIST_WORD: usize = 213;
/// Each process takes this many 64-bit words in the list. The first holds its PID, and the second its memory.
const ROW_WORDS: usize = 4128 / 8;
const MAX_ROWS: usize = 500;

/// Asks `cuGetProcAddress` for each of `exports`, with every CUDA version and flag. Returns the number of look-ups
/// that gave an address, and the names for which some address was not one of the exports.
pub fn look_up(cuda: &Cuda, exports: &[String]) -> Result<(usize, BTreeSet<String>)> {
    let newest = out_value(|version| cuda.cuDriverGetVersion(version))?;
    let (mut answered, mut unexpected) = (0, BTreeSet::new());
    for name in exports.iter().map(|export| base_name(export)).collect::<BTreeSet<_>>() {
        let known: Vec<_> = exports
            .iter()
            .filter(|export| base_name(export) == name)
            .map(|export| cuda.export(export))
            .collect();
        // A version is 1000 × major + 10 × minor, and no minor number has reached 10.
        let versions = (2000..=newest).step_by(10).filter(|version| version % 1000 < 100);
        for address in
            versions.flat_map(|version| [0, 1, 2].map(|flags| cuda.get_proc_address(name, version, flags)))
        {
            answered += usize::from(address != 0);
            if address != 0 && !known.contains(&address) {
                unexpected.insert(name.to_owned());
            }
        }
    }
    Ok((answered, unexpected))
}

/// Returns each PID, with its bytes, in NVML's private list of the processes on a card.
pub fn private_process_list(uuid: &str) -> Result<Vec<(u32, u64)>> {
    let uuid = CString::new(uuid)?;
    let succeed = |what: &str, status: u32| {
        (status == 0).then_some(()).with_context(|| format!("{what} failed with {status}"))
    };
    // The buffer has twice the size that is expected, in case a newer driver has longer rows.
    let mut rows = vec![0_u64; 2 * MAX_ROWS * ROW_WORDS];
    let (mut device, mut table, mut count) = (0, std::ptr::null(), MAX_ROWS as u32);
    // SAFETY: the public signatures are NVIDIA's. The private ones are the assumption under test.
    unsafe {
        let nvml = std::mem::ManuallyDrop::new(Library::new("libnvidia-ml.so.1")?);
        succeed("nvmlInit_v2", nvml.get::<extern "C" fn() -> u32>("nvmlInit_v2")?())?;
        let find =
            nvml.get::<extern "C" fn(*const c_char, &mut usize) -> u32>("nvmlDeviceGetHandleByUUID")?;
        succeed("finding the card", find(uuid.as_ptr(), &mut device))?;
        let get_table =
            nvml.get::<extern "C" fn(&mut *const usize, &[u8; 16]) -> u32>("nvmlInternalGetExportTable")?;
        succeed("asking for the table", get_table(&mut table, &TABLE_ID))?;
        // The table's first word is its size in bytes.
        ensure!(
            *table / 8 > COMPUTE_LIST_WORD && *table.add(COMPUTE_LIST_WORD) != 0,
            "the table has no process list"
        );
        let list = std::mem::transmute::<usize, extern "C" fn(usize, &mut u32, *mut u64) -> u32>(
            *table.add(COMPUTE_LIST_WORD),
        );
        succeed("the list", list(device, &mut count, rows.as_mut_ptr()))?;
    }
    Ok(rows.chunks(ROW_WORDS).take(count as usize).map(|row| (row[0] as u32, row[1])).collect())
}

/// Runs `nvidia-smi`, and returns its output, or `None` if it is not installed.
pub fn nvidia_smi(arguments: &[String]) -> Result<Option<String>> {
    let output = match Command::new("nvidia-smi").args(arguments).output() {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        output => output.context("cannot run nvidia-smi")?,
    };
    let text = String::from_utf8_lossy(&output.stdout).into_owned();
    ensure!(
        output.status.success(),
        "nvidia-smi ended with {}: {}",
        output.status,
        text.lines().next().unwrap_or_default()
    );
    Ok(Some(text))
}
