//! Repairs what a reboot does to the folders of a Docker container. Docker starts such a container again by itself,
//! so the shim is the first of aliquot's code to run.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;

use aliquot_share::ledger::Ledger;
use aliquot_share::locations::{BOARD_DIR, BOOT_FILE, BOOT_ID, LEDGER_DIR, LEDGER_FILE};

use crate::base::shield;

/// Makes the repairs that this process has the rights for. No limit depends on them.
pub fn repair_container() {
    // Docker creates a missing board so that only root can write there.
    if fs::metadata(BOARD_DIR).is_ok_and(|board| board.uid() == 0 && board.mode() & 0o7777 == 0o755)
        && fs::read_dir(BOARD_DIR).is_ok_and(|mut files| files.next().is_none())
    {
        let _ = fs::set_permissions(BOARD_DIR, Permissions::from_mode(0o1777));
    }
    // The monotonic clock has started again, so the old ledger's instants would count as debts.
    let boot_file = Path::new(LEDGER_DIR).join(BOOT_FILE);
    if let Ok(last_boot) = fs::read(&boot_file)
        && let Some(this_boot) = fs::read(BOOT_ID).ok().filter(|this_boot| *this_boot != last_boot)
    {
        let _ = Ledger::remove_if_unused(&Path::new(LEDGER_DIR).join(LEDGER_FILE));
        let _ = shield::write_without_signals(|| fs::write(boot_file, this_boot));
    }
}
