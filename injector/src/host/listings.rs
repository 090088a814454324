//! The listings, through which the users of a machine see each other's shares with no daemon.
//!
//! Each tenant has one small file, in a folder of its owner's default home. Every user can read that folder and only
//! its owner can write there. So a listing's owner is certain, and nobody can change or hide another user's listing.

use std::fs;
use std::path::{Path, PathBuf};

use aliquot_share::Share;
use anyhow::{Result, anyhow};
use serde::{Deserialize, Serialize};

use super::files;
use super::home::{Home, PUBLIC_PARENTS};
use super::identity::Identity;
use super::process::Started;
use super::user::User;

const FOLDER: &str = "listings";
/// A real listing has a few hundred bytes. The bound keeps another user's files from stalling a reader.
const MAX_BYTES: u64 = 16 << 10;

/// Tells all users of one tenant. Its fields are the format of the file.
#[derive(Clone, Serialize, Deserialize)]
pub struct Listing {
    pub identity: Identity,
    /// The home that has the tenant's record, for root to find it.
    pub home: PathBuf,
    /// The share that the tenant has. It is `None` while a new tenant's request is being checked.
    pub share: Option<Share>,
    pub request: Option<Request>,
}

/// Announces a share that a command is checking, so that no other command takes the same room meanwhile.
#[derive(Clone, Serialize, Deserialize)]
pub struct Request {
    pub share: Share,
    /// The request lapses when this process ends.
    pub by: Started,
}

impl Listing {
    /// Writes or replaces the listing. The caller must be acting as `owner`.
    pub fn publish(&self, owner: User) -> Result<()> {
        files::write(&folder_of(owner)?, file_name(&self.identity.id), &serde_json::to_vec(self)?)
    }

    /// Removes the listing. The caller must be acting as `owner`.
    pub fn remove(&self, owner: User) {
        if let Ok(dir) = folder_of(owner) {
            let _ = fs::remove_file(dir.join(file_name(&self.identity.id)));
        }
    }

    /// Returns the share that is being checked, if the command that asked for it is still running.
    pub fn requested(&self) -> Option<Share> {
        self.request.as_ref().filter(|request| request.by.process().is_some()).map(|request| request.share)
    }
}

/// Reads the listings in these default homes, each with its owner.
pub fn read_all(homes: &[Home]) -> Vec<(User, Listing)> {
    let read = |path: PathBuf| {
        let listing: Listing = serde_json::from_slice(&files::read_at_most(&path, MAX_BYTES).ok()?).ok()?;
        // This also skips drafts, and keeps an ID from leading to another folder.
        (path.file_name()? == file_name(&listing.identity.id).as_str()).then_some(listing)
    };
    let mut listings = Vec::new();
    for home in homes {
        let reader = if User::current().is_root() { home.owner } else { User::current() };
        let found =
            reader.act(|| Ok(Vec::from_iter(files::entries(&home.dir.join(FOLDER)).filter_map(read))));
        listings.extend(found.into_iter().flatten().map(|listing| (home.owner, listing)));
    }
    listings
}

/// Returns the folder for `owner`'s listings.
pub fn folder_of(owner: User) -> Result<PathBuf> {
    let in_parent = |parent: &&str| {
        let dir = Home::default_in(Path::new(parent), owner).ok()?.dir.join(FOLDER);
        files::make_dir(&dir, files::READABLE_BY_ALL).ok().map(|()| dir)
    };
    let mut parents = PUBLIC_PARENTS.iter().filter(|parent| Path::new(parent).is_dir());
    parents.find_map(in_parent).ok_or_else(|| anyhow!("cannot write in any of {}", PUBLIC_PARENTS.join(", ")))
}

fn file_name(id: &str) -> String {
    format!("{id}.json")
}
