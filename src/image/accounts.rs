//! An image's `/etc/passwd` and `/etc/group`.

use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result};
use protocol::bail_with_code;

use super::view::Merged;

const MAX_FILE_SIZE: u64 = 8 << 20;

/// A user or a group, as an image or a request names it.
#[derive(Clone, Debug, PartialEq)]
pub enum Principal {
    Id(u32),
    Name(String),
}

impl Principal {
    /// Reads an ID or a name. Text that looks like a number is never looked up as a name, whatever
    /// the account files say.
    pub fn parse(text: &str) -> Result<Self> {
        let digits = text.strip_prefix(['-', '+']).unwrap_or(text);
        if digits.is_empty() || !digits.bytes().all(|byte| byte.is_ascii_digit()) {
            return Ok(Self::Name(text.into()));
        }
        match parse_id(text) {
            Some(id) => Ok(Self::Id(id)),
            None => bail_with_code!(
                InvalidArgument,
                "{text} is out of range for a user or group ID"
            ),
        }
    }

    /// Reads `user[:group]`. A half that is empty or missing is `None`.
    pub fn parse_pair(text: &str) -> Result<(Option<Self>, Option<Self>)> {
        let (user, group) = text.split_once(':').unwrap_or((text, ""));
        Ok((Self::parse_optional(user)?, Self::parse_optional(group)?))
    }

    fn parse_optional(text: &str) -> Result<Option<Self>> {
        if text.is_empty() {
            return Ok(None);
        }
        Ok(Some(Self::parse(text)?))
    }
}

/// Reads a user or group ID. The highest value is rejected, since to the kernel it means "do not
/// change".
fn parse_id(text: &str) -> Option<u32> {
    text.parse().ok().filter(|id| *id != u32::MAX)
}

/// The users and groups that an image defines. The files stay text, since millions of short lines
/// would take many times their size once parsed.
#[derive(Clone, Debug, Default)]
pub struct Accounts {
    passwd: String,
    group: String,
}

/// One line of `/etc/passwd`.
#[derive(Clone, Copy, Debug)]
pub struct User<'a> {
    pub name: &'a str,
    pub uid: u32,
    pub gid: u32,
    pub home: &'a str,
}

#[derive(Debug)]
struct Group<'a> {
    name: &'a str,
    gid: u32,
    members: &'a str,
}

impl Accounts {
    /// Reads both files from an image's root. A missing file counts as empty.
    pub(super) fn read(root: &Merged) -> Result<Self> {
        let passwd = read_file(root, "/etc/passwd").context("read the image's /etc/passwd")?;
        let group = read_file(root, "/etc/group").context("read the image's /etc/group")?;
        Ok(Self::new(passwd, group))
    }

    /// Takes the text of both files. Malformed lines are skipped, as the C library skips them.
    pub fn new(passwd: impl Into<String>, group: impl Into<String>) -> Self {
        Self {
            passwd: passwd.into(),
            group: group.into(),
        }
    }

    /// Returns the size of both files, in bytes.
    pub(super) fn size(&self) -> usize {
        self.passwd.len() + self.group.len()
    }

    fn groups(&self) -> impl Iterator<Item = Group<'_>> {
        rows(&self.group).filter_map(|row| Group::parse(&row))
    }

    /// Returns the first user with that ID or name.
    pub fn user(&self, principal: &Principal) -> Option<User<'_>> {
        let mut users = rows(&self.passwd).filter_map(|row| User::parse(&row));
        users.find(|user| match principal {
            Principal::Id(uid) => user.uid == *uid,
            Principal::Name(name) => user.name == name,
        })
    }

    /// Returns the ID of the first group with that name.
    pub fn gid_of(&self, name: &str) -> Option<u32> {
        self.groups()
            .find(|group| group.name == name)
            .map(|group| group.gid)
    }

    /// Returns the IDs of the groups that list the user. A group with the user's own name is left
    /// out, since it is meant as the primary group.
    pub fn memberships(&self, user: User<'_>) -> impl Iterator<Item = u32> {
        self.groups()
            .filter(move |group| group.name != user.name && group.has_member(user.name))
            .map(|group| group.gid)
    }
}

impl<'a> User<'a> {
    fn parse(row: &[&'a str]) -> Option<Self> {
        // A line without a user ID is skipped, so that it cannot be taken for root.
        let uid = parse_id(row.get(2)?)?;
        let gid = match row.get(3) {
            None | Some(&"") => 0,
            Some(text) => parse_id(text)?,
        };
        Some(Self {
            name: row[0],
            uid,
            gid,
            home: row.get(5).copied().unwrap_or_default(),
        })
    }
}

impl<'a> Group<'a> {
    fn parse(row: &[&'a str]) -> Option<Self> {
        let gid = parse_id(row.get(2)?)?;
        Some(Self {
            name: row[0],
            gid,
            members: row.get(3).copied().unwrap_or_default(),
        })
    }

    fn has_member(&self, name: &str) -> bool {
        self.members
            .split(',')
            .any(|member| !member.is_empty() && member == name)
    }
}

fn read_file(root: &Merged, path: &str) -> Result<String> {
    let mut bytes = Vec::new();
    if let Some(file) = root.open_file(Path::new(path))? {
        file.take(MAX_FILE_SIZE + 1).read_to_end(&mut bytes)?;
    }
    if bytes.len() as u64 > MAX_FILE_SIZE {
        bail_with_code!(
            InvalidArgument,
            "it is larger than {} MiB",
            MAX_FILE_SIZE >> 20
        );
    }
    Ok(String::from_utf8_lossy(&bytes).into())
}

/// Splits each line that is not a comment into its fields.
fn rows(text: &str) -> impl Iterator<Item = Vec<&str>> {
    text.lines()
        .map(str::trim)
        .filter(|line| !line.starts_with('#'))
        .map(|line| line.splitn(7, ':').collect())
}
