//! Decides whether a new or changed share is allowed on this machine, counting every user's tenants.
//!
//! `settings` reads the administrator's file, `room` compares a share with the cards, and `rules` gives the verdict.
//!
//! There is no lock, because a user who held one could stop all the others. A command first publishes its request, and
//! then reads everybody's listings. Of two commands that race, at least one therefore sees the other. A command that
//! finds no room while another request is open withdraws its own, and tries again after a random pause.

mod room;
mod rules;
mod settings;

use std::time::{Duration, Instant};

use aliquot_share::Share;
use anyhow::Result;

pub use self::rules::Change;
pub use self::settings::{Limit, SETTINGS_FILE, Settings};
use crate::host::home::Home;
use crate::host::listings::{Listing, Request};
use crate::host::process::Started;
use crate::host::survey;
use crate::output;

/// Another command's request is open for milliseconds, unless that command has been stopped.
const PATIENCE: Duration = Duration::from_secs(3);
const MAX_PAUSE_MS: u64 = 200;

/// Checks a change, and calls `apply` to write the tenant's files if it is allowed. `own_home` is the caller's.
pub fn book(
    own_home: &Home,
    settings: &Settings,
    change: &Change,
    apply: impl FnOnce() -> Result<()>,
) -> Result<()> {
    let owner = change.home.owner;
    let publish = |share: Option<Share>, request: Option<Request>| {
        let listing =
            Listing { identity: change.identity.clone(), home: change.home.dir.clone(), share, request };
        owner.act(|| match (&listing.share, &listing.request) {
            (None, None) => {
                listing.remove(owner);
                Ok(())
            }
            _ => listing.publish(owner),
        })
    };

    let began = Instant::now();
    let verdict = loop {
        // A failure is reported below. The share itself holds without a listing.
        let _ = publish(change.old, Some(Request { share: change.new, by: Started::this_process() }));
        let tenants = survey::all_tenants(own_home);
        let is_contested = tenants.iter().any(|it| it.requested.is_some() && !change.is_about(it));
        let verdict = rules::judge(change, settings, tenants);
        if verdict.is_ok() || !is_contested || began.elapsed() > PATIENCE {
            break verdict;
        }
        let _ = publish(change.old, None);
        std::thread::sleep(Duration::from_millis(fastrand::u64(..MAX_PAUSE_MS)));
    };

    let warning = verdict.and_then(|warning| owner.act(apply).map(|()| warning));
    let published = publish(if warning.is_ok() { Some(change.new) } else { change.old }, None);
    warning?.into_iter().for_each(output::warn);
    if let Some(error) = published.err().filter(|_| !change.identity.is_nested) {
        output::warn(format!("other users will not see this share: {error:#}"));
    }
    Ok(())
}
