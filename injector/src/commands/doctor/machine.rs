//! Checks what the calling process finds on this machine: the driver, the cards, aliquot's folder, the board and the
//! administrator's settings.

use std::mem::ManuallyDrop;

use aliquot_share::{Bytes, Share};
use anyhow::{Result, anyhow, bail, ensure};
use libloading::Library;

use super::finding::Finding;
use crate::booking::{SETTINGS_FILE, Settings};
use crate::host::cards::{Card, Cards};
use crate::host::home::Home;
use crate::host::user::User;
use crate::host::{board, survey};
use crate::output;

const CUDA_LIBRARY: &str = "libcuda.so.1";
const CUDA_SUCCESS: u32 = 0;
/// The shim returns this from `cuInit` when it cannot enforce a share.
const CUDA_NOT_PERMITTED: u32 = 800;

/// Starts CUDA as a program would, and reports the cards that it shows. This creates no context, so it takes none
/// of the tenant's memory.
pub fn start_cuda() -> Finding {
    match card_sizes_in_cuda() {
        Ok(sizes) => {
            let cards = output::counted(sizes.len(), "card");
            let sizes: Vec<_> = sizes.into_iter().map(output::size).collect();
            Finding::ok("driver", format!("CUDA starts, and shows {cards} of {}", sizes.join(", ")))
        }
        Err(error) => Finding::fault("driver", error.to_string()),
    }
}

fn card_sizes_in_cuda() -> Result<Vec<Bytes>> {
    type Init = extern "C" fn(flags: u32) -> u32;
    type TotalMemory = extern "C" fn(bytes: &mut u64, device: i32) -> u32;
    let missing = |_| anyhow!("{CUDA_LIBRARY} is missing, so there is no card to limit");
    // SAFETY: this is NVIDIA's library, and these are its signatures. It is never unloaded, so the addresses that
    // this function and the shim keep stay valid.
    let (init, total_memory) = unsafe {
        let cuda = ManuallyDrop::new(Library::new(CUDA_LIBRARY).map_err(missing)?);
        let init = *cuda.get::<Init>(b"cuInit").map_err(missing)?;
        (init, *cuda.get::<TotalMemory>(b"cuDeviceTotalMem_v2").map_err(missing)?)
    };
    match init(0) {
        CUDA_SUCCESS => {}
        CUDA_NOT_PERMITTED => bail!("CUDA is not permitted to start; the reason is on standard error"),
        status => bail!("CUDA does not start: cuInit returns {status} (100 means that there is no card)"),
    }
    let size = |device| {
        let mut bytes = 0;
        (total_memory(&mut bytes, device) == CUDA_SUCCESS).then_some(Bytes(bytes))
    };
    let sizes: Vec<_> = (0..).map_while(size).collect();
    ensure!(!sizes.is_empty(), "CUDA starts, but reports the size of no card");
    Ok(sizes)
}

/// Lists the cards that NVML shows.
pub fn list_cards() -> Finding {
    let describe = |card: &Card| match card.status.total {
        Bytes(0) => format!("{} with no memory figures, as with unified memory", card.status.model),
        total => format!("{} of {}", card.status.model, output::size(total)),
    };
    match Cards::open(None).and_then(|cards| cards.read()) {
        Ok(cards) if cards.is_empty() => Finding::fault("driver", "no card answers"),
        Ok(cards) => Finding::ok("driver", cards.iter().map(describe).collect::<Vec<_>>().join(", ")),
        Err(error) => Finding::fault("driver", format!("{error}; `aliquot run --simulate` needs none")),
    }
}

/// Checks that `aliquot run` could unpack the shim, and lists the tenants that the user can examine.
pub fn check_home() -> Finding {
    let (dir, mut tenants) =
        match Home::open().and_then(|home| Ok((home.or_lasting().shim_dir()?, survey::all_tenants(&home)))) {
            Ok(found) => found,
            Err(error) => return Finding::fault("folder", format!("{error:#}")),
        };
    tenants.retain(|tenant| tenant.run.is_some());
    if tenants.is_empty() {
        return Finding::ok("folder", format!("`aliquot run` can use {}", dir.display()));
    }
    let tenants = Vec::from_iter(tenants.iter().map(|it| format!("{} (--pid {})", it.label, it.pid())));
    Finding::ok("folder", format!("your runs are {}", tenants.join(", ")))
}

/// Checks the board that new tenants would get. If root runs this, it also repairs the board.
pub fn check_shared_board() -> Finding {
    match board::open_shared(None) {
        Ok(dir) => Finding::ok("board", format!("all users can use {}", dir.display())),
        Err(error) => Finding::fault("board", format!("floors will not hold between users: {error:#}")),
    }
}

/// Reports what the administrator's file means for this user, if it sets anything.
pub fn check_settings() -> Option<Finding> {
    let settings = match Settings::read() {
        Ok(settings) if settings == Settings::default() => return None,
        Ok(settings) => settings,
        Err(error) => return Some(Finding::fault("settings", format!("{error:#}").replace('\n', " "))),
    };
    if let unknown @ [_, ..] = &settings.unknown_users()[..] {
        let text = format!("{SETTINGS_FILE} names users who do not exist: {}", unknown.join(", "));
        return Some(Finding::fault("settings", text));
    }
    let allowance = settings.allowance(User::current());
    let default = output::share(allowance.complete(Share::default()));
    let max = Share { memory: allowance.max_memory(), cores: allowance.max_cores(), ..Share::default() };
    let text = format!("{SETTINGS_FILE} gives you {default} by default, and in all {}", output::share(max));
    Some(Finding::ok("settings", text))
}
