//! The machine's users, and how root acts for one of them.

use std::fmt;

use anyhow::{Context, Result};
use nix::unistd::{self, Gid, Uid};

/// The group that stands in for that of a user who is not in the user database.
const NO_GROUP: u32 = 65534;

/// Identifies a user by their user ID. It is displayed as their login name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct User(pub u32);

impl User {
    /// Returns the user who runs this command.
    pub fn current() -> Self {
        Self(Uid::effective().as_raw())
    }

    /// Returns whether any user has this login name.
    pub fn exists(name: &str) -> bool {
        unistd::User::from_name(name).is_ok_and(|entry| entry.is_some())
    }

    pub fn is_root(self) -> bool {
        self.0 == 0
    }

    /// Runs `work` with only this user's rights. For any user but the current one, that needs root.
    ///
    /// Root does all its work in a user's folders this way. The user could otherwise plant a link there, and have root
    /// read or overwrite any file.
    pub fn act<T>(self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let (caller, callers_group) = (Uid::effective(), Gid::effective());
        if self.0 == caller.as_raw() {
            return work();
        }
        let group = self.entry().map_or(Gid::from_raw(NO_GROUP), |entry| entry.gid);
        // Root's other groups would open files to the user too, and root has no need of them.
        let changed = unistd::setgroups(&[])
            .and_then(|()| unistd::setegid(group))
            .and_then(|()| unistd::seteuid(Uid::from_raw(self.0)));
        let result = changed.with_context(|| format!("cannot act for {self}")).and_then(|()| work());
        unistd::seteuid(caller)?;
        unistd::setegid(callers_group)?;
        result
    }

    fn entry(self) -> Option<unistd::User> {
        unistd::User::from_uid(Uid::from_raw(self.0)).ok().flatten()
    }
}

impl fmt::Display for User {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.entry() {
            Some(entry) => f.write_str(&entry.name),
            None => write!(f, "{}", self.0),
        }
    }
}
