//! Image names, completed as Docker does: `nginx` is `docker.io/library/nginx:latest`.

use std::fmt;
use std::str::FromStr;

use anyhow::{Result, ensure};
use protocol::error::{Code, ContextWithCode};

use super::Digest;
use crate::support::id;

/// The registry of a name that gives none.
pub const DOCKER_HUB: &str = "docker.io";

/// A complete and valid image name.
#[derive(Clone, Debug, PartialEq)]
pub struct Reference {
    /// A host name or an address, with an optional port.
    pub registry: String,
    pub repository: String,
    pub version: Version,
}

/// Which image of a repository is meant. If a name has both a tag and a digest, the digest decides.
#[derive(Clone, Debug, PartialEq)]
pub enum Version {
    Tag(String),
    Digest(Digest),
}

impl Reference {
    /// Returns `REGISTRY/REPOSITORY`.
    pub fn full_repository(&self) -> String {
        format!("{}/{}", self.registry, self.repository)
    }

    /// Returns the name of `digest` in the same repository.
    pub fn at(&self, digest: Digest) -> Self {
        Self {
            version: Version::Digest(digest),
            ..self.clone()
        }
    }
}

impl FromStr for Reference {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        parse(text).context_with_code(Code::InvalidArgument, || {
            format!("read the image name {text:?}")
        })
    }
}

fn parse(text: &str) -> Result<Reference> {
    ensure!(
        !id::is_valid(text),
        "64 hexadecimal digits are an image's ID, and not a name"
    );
    let (name, digest) = match text.split_once('@') {
        Some((name, digest)) => (name, Some(digest)),
        None => (text, None),
    };
    let (name, tag) = match name.rsplit_once(':') {
        Some((name, tag)) if !tag.contains('/') => (name, tag),
        _ => (name, "latest"),
    };
    let (registry, path) = match name.split_once('/') {
        Some(("index.docker.io", path)) => (DOCKER_HUB, path),
        Some((first, path)) if looks_like_host(first) => (first, path),
        _ => (DOCKER_HUB, name),
    };

    // Docker's grammar also accepts a host that is valid as part of a path, such as `my_host.lan`.
    let is_valid_host = is_registry(registry) || is_path_part(registry);
    ensure!(
        is_valid_host,
        "the registry must be a host name or an address, with an optional port"
    );
    ensure!(
        path.split('/').all(is_path_part),
        "the repository must be lower-case words between slashes"
    );

    let repository = if registry == DOCKER_HUB && !path.contains('/') {
        format!("library/{path}")
    } else {
        path.to_owned()
    };
    ensure!(
        repository.len() <= 255,
        "the repository's full name must have at most 255 characters"
    );
    ensure!(is_tag(tag), "the tag is not valid");

    let version = match digest {
        Some(digest) => Version::Digest(digest.parse()?),
        None => Version::Tag(tag.into()),
    };
    Ok(Reference {
        registry: registry.into(),
        repository,
        version,
    })
}

/// Returns whether the first part of a name is meant as a registry, and not as part of the path.
fn looks_like_host(part: &str) -> bool {
    part == "localhost" || part.contains(['.', ':']) || part.contains(char::is_uppercase)
}

fn is_tag(tag: &str) -> bool {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"_.-".contains(&byte);
    tag.bytes().all(is_allowed) && (1..=128).contains(&tag.len()) && !tag.starts_with(['.', '-'])
}

fn is_registry(text: &str) -> bool {
    let host = match text.rsplit_once(':') {
        Some((host, port)) if port.parse::<u16>().is_ok() => host,
        _ => text,
    };
    if let Some(rest) = host.strip_prefix('[')
        && let Some(address) = rest.strip_suffix(']')
    {
        return address.parse::<std::net::Ipv6Addr>().is_ok();
    }
    host.split('.').all(is_host_label)
}

fn is_host_label(label: &str) -> bool {
    !label.is_empty()
        && label
            .bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
}

fn is_path_part(part: &str) -> bool {
    let is_letter = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    let is_separator =
        |run: &str| matches!(run, "." | "_" | "__") || run.bytes().all(|byte| byte == b'-');
    part.starts_with(is_letter)
        && part.ends_with(is_letter)
        && part.split(is_letter).all(is_separator)
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tag(tag) => tag.fmt(f),
            Self::Digest(digest) => digest.fmt(f),
        }
    }
}

impl fmt::Display for Reference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let separator = match self.version {
            Version::Tag(_) => ':',
            Version::Digest(_) => '@',
        };
        write!(
            f,
            "{}/{}{separator}{}",
            self.registry, self.repository, self.version
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn short_names_are_completed() {
        let digest = Digest::of(b"");
        for (given, full) in [
            ("nginx", "docker.io/library/nginx:latest"),
            ("nginx:1.2_a", "docker.io/library/nginx:1.2_a"),
            ("user/a--b__c.d", "docker.io/user/a--b__c.d:latest"),
            ("index.docker.io/nginx", "docker.io/library/nginx:latest"),
            ("localhost/app", "localhost/app:latest"),
            ("my_host.lan/app", "my_host.lan/app:latest"),
            ("host:5000/a/b", "host:5000/a/b:latest"),
            ("[::1]:5000/app:v1", "[::1]:5000/app:v1"),
            (
                &format!("a.io/app:v1@{digest}"),
                &format!("a.io/app@{digest}"),
            ),
        ] {
            assert_eq!(given.parse::<Reference>().unwrap().to_string(), full);
        }
    }

    #[test]
    fn the_length_is_that_of_the_completed_name() {
        assert_eq!(
            [247, 248].map(|length| "a".repeat(length).parse::<Reference>().is_ok()),
            [true, false]
        );
    }

    #[test]
    fn nothing_that_could_bend_a_path_or_url_is_a_name() {
        for bad in [
            "",
            "Nginx",
            "a.io/../b",
            "../a",
            "a//b",
            "a:",
            "a:-t",
            "a?x=1",
            "a@sha256:..",
            "a.io:x/b",
            "a b",
            "a..b",
        ] {
            assert!(bad.parse::<Reference>().is_err(), "{bad}");
        }
    }
}
