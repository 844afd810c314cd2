//! Finds the user and the groups that an app runs as. No failure here ever falls back to root.

use std::collections::BTreeSet;

use anyhow::Result;
use protocol::bail_with_code;
use serde::{Deserialize, Serialize};

use crate::image::{Accounts, Principal};
use crate::request::Security;

/// The user and the groups that an app runs as.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Identity {
    pub uid: u32,
    pub gid: u32,
    /// The supplementary groups, sorted. They include the primary group, which a set-group-ID
    /// program could otherwise drop.
    pub groups: Vec<u32>,
    /// The user's home directory in the image, or `/`.
    pub home: String,
}

/// Looks up the request's user, or else the image's, in the image's `accounts`.
pub fn resolve(security: &Security, image_user: &str, accounts: &Accounts) -> Result<Identity> {
    let (user, group) = match &security.user {
        // The image's group applies only with the image's user. kubelet always names a user, and so
        // leaves that group out.
        Some(requested) => Principal::parse_pair(requested)?,
        None if security.group.is_some() => {
            bail_with_code!(InvalidArgument, "a group was given without a user")
        }
        None => Principal::parse_pair(image_user)?,
    };

    let user = user.unwrap_or(Principal::Id(0));
    let account = accounts.user(&user);
    let uid = match (&user, account) {
        (_, Some(account)) => account.uid,
        (Principal::Id(uid), None) => *uid,
        (Principal::Name(name), None) => {
            bail_with_code!(
                InvalidArgument,
                "the image's /etc/passwd has no user {name:?}"
            )
        }
    };
    let gid = match security.group.map(Principal::Id).or(group) {
        Some(Principal::Id(gid)) => gid,
        Some(Principal::Name(name)) => match accounts.gid_of(&name) {
            Some(gid) => gid,
            None => bail_with_code!(
                InvalidArgument,
                "the image's /etc/group has no group {name:?}"
            ),
        },
        None => account.map_or(0, |account| account.gid),
    };

    let mut groups = BTreeSet::from([gid]);
    groups.extend(&security.groups);
    if let Some(account) = account
        && !security.strict_groups
    {
        groups.extend(accounts.memberships(account));
    }

    Ok(Identity {
        uid,
        gid,
        groups: groups.into_iter().collect(),
        home: home_directory(account.map(|account| account.home)),
    })
}

/// Returns the home directory that the image's `accounts` give a user ID, or else `/`.
pub fn home_of(uid: u32, accounts: &Accounts) -> String {
    home_directory(
        accounts
            .user(&Principal::Id(uid))
            .map(|account| account.home),
    )
}

fn home_directory(from_account: Option<&str>) -> String {
    match from_account {
        Some(home) if !home.is_empty() => home.into(),
        _ => "/".into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ids(security: Security, image_user: &str) -> Result<(u32, Vec<u32>)> {
        let passwd = "root:x:0:0::/root:\n#web:x:0:0\nweb:x:33:34::/srv:/bin/sh\r\n\
                      1000:x:0:0::/:\nbad:x:4294967296:0::/:\n";
        let accounts = Accounts::new(passwd, "web:x:34:\nlogs:x:50:root,web\nstaff:x:60:webber\n");
        resolve(&security, image_user, &accounts).map(|identity| (identity.uid, identity.groups))
    }

    fn as_user(user: &str) -> Security {
        Security {
            user: Some(user.into()),
            ..Security::default()
        }
    }

    #[test]
    fn groups_come_from_the_request_and_the_image() {
        assert_eq!(ids(Security::default(), "").unwrap(), (0, vec![0, 50]));
        assert_eq!(
            ids(Security::default(), "web:staff").unwrap(),
            (33, vec![50, 60])
        );
        assert_eq!(
            ids(
                Security {
                    groups: vec![7, 34],
                    ..as_user("33")
                },
                ""
            )
            .unwrap(),
            (33, vec![7, 34, 50])
        );
        assert_eq!(
            ids(
                Security {
                    strict_groups: true,
                    group: Some(9),
                    ..as_user("web")
                },
                ""
            )
            .unwrap(),
            (33, vec![9])
        );
    }

    #[test]
    fn the_images_group_counts_only_if_the_request_names_no_user() {
        assert_eq!(ids(Security::default(), "5:6").unwrap(), (5, vec![6]));
        assert_eq!(ids(as_user("5"), "5:6").unwrap(), (5, vec![0]));
        assert_eq!(ids(as_user("5"), "5:nosuch").unwrap(), (5, vec![0]));
    }

    #[test]
    fn nothing_falls_back_to_root() {
        assert_eq!(ids(as_user("1000"), "").unwrap().0, 1000);
        for user in [
            "nobody",
            "bad",
            "4294967295",
            "4294967296",
            "-1",
            "web:nogroup",
        ] {
            assert!(ids(Security::default(), user).is_err(), "{user}");
        }
    }
}
