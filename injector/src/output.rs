//! Figures and names, written for people.

use aliquot_share::{Bytes, Priority, Share};

/// To about three figures.
pub fn size(size: Bytes) -> String {
    match size.mib() {
        mib @ ..1024 => format!("{mib} MiB"),
        mib => format!("{:.1} GiB", mib as f64 / 1024.0),
    }
}

/// In its largest unit.
pub fn span(seconds: f64) -> String {
    match seconds {
        ..120.0 => format!("{seconds:.0} s"),
        ..7200.0 => format!("{:.0} min", seconds / 60.0),
        ..172_800.0 => format!("{:.0} h", seconds / 3600.0),
        _ => format!("{:.0} days", seconds / 86_400.0),
    }
}

pub fn counted(count: usize, thing: &str) -> String {
    format!("{count} {thing}{}", if count == 1 { "" } else { "s" })
}

pub fn share(share: Share) -> String {
    let parts = [
        Some(share.memory.map_or("no memory limit".into(), |memory| format!("memory {memory}"))),
        Some(share.cores.map_or("no cores limit".into(), |cores| format!("cores {cores}"))),
        share.burst.then(|| "burst".into()),
        (share.priority != Priority::Normal).then(|| format!("{} priority", share.priority)),
    ];
    Vec::from_iter(parts.into_iter().flatten()).join(", ")
}

/// Somebody else's text, with nothing in it that a terminal would obey.
pub fn harmless(text: &str) -> String {
    text.replace(char::is_control, "?")
}
