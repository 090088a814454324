//! What every export shares: `nvmlReturn_t`, and the library's start and end.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicU32, Ordering};

use aliquot_simulator::Machine;
use aliquot_simulator::abi::Null;

pub type Result<T = ()> = std::result::Result<T, Error>;

#[derive(Clone, Copy, Debug)]
pub enum Error {
    Uninitialized = 1,
    InvalidArgument = 2,
    NotSupported = 3,
    NoPermission = 4,
    NotFound = 6,
    InsufficientSize = 7,
    DriverNotLoaded = 9,
    Timeout = 10,
    GpuIsLost = 15,
    ArgumentVersionMismatch = 25,
}

impl From<Null> for Error {
    fn from(_: Null) -> Self {
        Self::InvalidArgument
    }
}

/// `fn name | other_name (arguments) { body }`, any number of times.
macro_rules! exports {
    ($(fn $($name:ident)|+ ($($arguments:tt)*) $body:block)*) => {
        $(exports!(@names [$($name)+] ($($arguments)*) $body);)*
    };
    (@names [$($name:ident)+] $arguments:tt $body:block) => {
        $(
            #[unsafe(no_mangle)]
            extern "C" fn $name $arguments -> u32 {
                $crate::export::enter(stringify!($name), || $body)
            }
        )+
    };
}

static USERS: AtomicU32 = AtomicU32::new(0);

fn installed_machine() -> Option<&'static Machine> {
    static MACHINE: OnceLock<Option<Machine>> = OnceLock::new();
    MACHINE.get_or_init(|| Machine::of_this_process().ok()).as_ref()
}

/// The machine, between `nvmlInit` and the matching `nvmlShutdown`.
pub fn machine() -> Result<&'static Machine> {
    installed_machine().filter(|_| USERS.load(Ordering::SeqCst) > 0).ok_or(Error::Uninitialized)
}

pub fn enter(name: &str, body: impl FnOnce() -> Result) -> u32 {
    let is_supported = installed_machine().is_none_or(|machine| machine.settings().supports(name));
    let outcome = if is_supported { body() } else { Err(Error::NotSupported) };
    outcome.map_or_else(|error| error as u32, |()| 0)
}

exports! {
    fn nvmlInit | nvmlInit_v2 | nvmlInitWithFlags () {
        installed_machine().ok_or(Error::DriverNotLoaded)?;
        USERS.fetch_add(1, Ordering::SeqCst);
        Ok(())
    }

    fn nvmlShutdown () {
        let before = USERS.fetch_update(Ordering::SeqCst, Ordering::SeqCst, |users| users.checked_sub(1));
        before.map(drop).map_err(|_| Error::Uninitialized)
    }
}
