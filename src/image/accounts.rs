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
    /// What looks like a number is never looked up as a name, whatever the account files say.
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

    /// The halves of `user[:group]`; each may be empty.
    pub fn parse_pair(text: &str) -> Result<(Option<Self>, Option<Self>)> {
        let (user, group) = text.split_once(':').unwrap_or((text, ""));
        let half = |half: &str| (!half.is_empty()).then(|| Self::parse(half)).transpose();
        Ok((half(user)?, half(group)?))
    }
}

/// To the kernel, the highest value means "do not change".
fn parse_id(text: &str) -> Option<u32> {
    text.parse().ok().filter(|id| *id != u32::MAX)
}

#[derive(Debug, Default)]
pub struct Accounts {
    users: Vec<User>,
    groups: Vec<Group>,
}

#[derive(Debug)]
pub struct User {
    pub name: String,
    pub uid: u32,
    pub gid: u32,
    pub home: String,
}

#[derive(Debug)]
struct Group {
    name: String,
    gid: u32,
    members: String,
}

impl Accounts {
    pub(super) fn read(root: &Merged) -> Result<Self> {
        let read = |path: &str| -> Result<String> {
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
        };
        let read = |path| read(path).with_context(|| format!("read the image's {path}"));
        Ok(Self::parse(&read("/etc/passwd")?, &read("/etc/group")?))
    }

    /// As the C library does, it skips lines that make no sense.
    pub fn parse(passwd: &str, group: &str) -> Self {
        fn rows(text: &str) -> impl Iterator<Item = Vec<&str>> {
            text.lines()
                .map(str::trim)
                .filter(|line| !line.starts_with('#'))
                .map(|line| line.splitn(7, ':').collect())
        }
        let user = |row: Vec<&str>| {
            // A line without a user ID makes no account, least of all root's. One without a group ID has group 0.
            let uid = parse_id(row.get(2)?)?;
            let gid = match row.get(3) {
                None | Some(&"") => 0,
                Some(text) => parse_id(text)?,
            };
            Some(User {
                name: row[0].into(),
                uid,
                gid,
                home: row.get(5).copied().unwrap_or_default().into(),
            })
        };
        let to_group = |row: Vec<&str>| {
            let gid = parse_id(row.get(2)?)?;
            Some(Group {
                name: row[0].into(),
                gid,
                members: row.get(3).copied().unwrap_or_default().into(),
            })
        };
        Self {
            users: rows(passwd).filter_map(user).collect(),
            groups: rows(group).filter_map(to_group).collect(),
        }
    }

    pub fn user(&self, principal: &Principal) -> Option<&User> {
        self.users.iter().find(|user| match principal {
            Principal::Id(uid) => user.uid == *uid,
            Principal::Name(name) => user.name == *name,
        })
    }

    pub fn gid_of(&self, name: &str) -> Option<u32> {
        self.groups
            .iter()
            .find(|group| group.name == name)
            .map(|group| group.gid)
    }

    /// The groups that list the user. One that has the user's own name is meant as its primary group, and is left out.
    pub fn memberships(&self, user: &User) -> impl Iterator<Item = u32> {
        let lists_user = |group: &Group| {
            group
                .members
                .split(',')
                .any(|member| !member.is_empty() && member == user.name)
        };
        self.groups
            .iter()
            .filter(move |group| group.name != user.name && lists_user(group))
            .map(|group| group.gid)
    }
}
