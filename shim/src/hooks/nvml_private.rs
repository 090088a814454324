//! Hooks NVML's undocumented table of functions, from which `nvidia-smi` takes its list of processes.
//!
//! The driver's table is read-only. A program that asks for it gets a copy, in which the three functions that list
//! processes are replaced with wrappers that show only the tenant's.

use once_cell::race::OnceBox;

use super::declare::{guard, hooks};
use super::pointer::Pointer;
use crate::base::driver::nvml::{Device, Process};
use crate::base::loader::NVML;
use crate::base::outcome::Stop;
use crate::base::shield::Shield;
use crate::base::status::Status;
use crate::ops::startup;
use crate::ops::view::TenantView;

const TABLE_ID: [u8; 16] = 0xc4fe3e6c_c98f_6c4e_a327_ee696e12f7c4_u128.to_be_bytes();
/// The index of the function that lists compute processes. Two functions that list graphics processes follow it.
const FIRST_LIST: usize = 213;
const WRAPPERS: [List; 3] = [list::<0>, list::<1>, list::<2>];
/// Known tables have about 250 words. A much larger size means that the layout has changed.
const MAX_WORDS: usize = 4096;

type List = extern "C" fn(Device, Pointer<u32>, Pointer<Process<Details>>) -> Status;

/// Mirrors the end of a row in these lists, after the PID and the memory.
#[repr(C)]
#[derive(Clone, Copy)]
struct Details {
    instances: [u32; 2],
    unknown: u64,
    name: [u8; 4096],
}

/// Holds the driver's table, and the copy with the wrappers.
struct Tables {
    real: Vec<usize>,
    wrapped: Vec<usize>,
}

static TABLES: OnceBox<Tables> = OnceBox::new();

impl Tables {
    /// Copies the driver's table, whose first word is its size in bytes.
    fn copy(table: Pointer<usize>) -> Option<Self> {
        let words = table.get()? / size_of::<usize>();
        let real = (words <= MAX_WORDS).then(|| table.get_all(words))?;
        let mut wrapped = real.clone();
        for (word, wrapper) in
            wrapped.iter_mut().skip(FIRST_LIST).zip(WRAPPERS).filter(|(word, _)| **word != 0)
        {
            *word = wrapper as usize;
        }
        Some(Self { real, wrapped })
    }
}

/// Wraps the function at `FIRST_LIST + INDEX` in the driver's table.
extern "C" fn list<const INDEX: usize>(
    device: Device,
    count: Pointer<u32>,
    buffer: Pointer<Process<Details>>,
) -> Status {
    let Some(tables) = TABLES.get() else { return Status::UNKNOWN };
    // SAFETY: this wrapper replaced the function at this index, which was not null.
    let real = || unsafe { std::mem::transmute::<usize, List>(tables.real[FIRST_LIST + INDEX]) }(device, count, buffer);
    let _shield = Shield::raise();
    guard(&NVML, real, || {
        let capacity = count.input()?;
        let (view, ()) = TenantView::after(device, || real().into_result().map_err(Stop::Fail))?;
        let mut rows = buffer.get_all(count.output()?.min(capacity) as usize);
        rows.retain_mut(|row| {
            let driver_pid = row.pid;
            let is_own = view.translate_row(row);
            if is_own && row.pid != driver_pid {
                row.rest.name = name_of(row.pid);
            }
            is_own
        });
        buffer.set_all(&rows);
        count.set(rows.len() as u32);
        Ok(())
    })
}

/// Returns a process's name. NVML looks the name up by the driver PID, which in a container finds the wrong process
/// or none.
fn name_of(pid: u32) -> [u8; 4096] {
    let command_line = std::fs::read(format!("/proc/{pid}/cmdline")).unwrap_or_default();
    let mut name = [0; 4096];
    name[..4095]
        .iter_mut()
        .zip(command_line.iter().take_while(|&&byte| byte != 0))
        .for_each(|(to, from)| *to = *from);
    name
}

hooks! { NVML:
    fn nvmlInternalGetExportTable(table: Pointer<Pointer<usize>>, id: Pointer<[u8; 16]>) = |real| {
        if id.get() != Some(TABLE_ID) || !startup::has_share() {
            return Err(Stop::Bypass);
        }
        real.call()?;
        let words = table.output()?;
        if let Ok(tables) = TABLES.get_or_try_init(|| Tables::copy(words).map(Box::new).ok_or(())) {
            table.set(Pointer::to_read_only(&tables.wrapped));
        }
        Ok(())
    };
}
