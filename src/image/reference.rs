//! Image names, completed as Docker does: `nginx` is `docker.io/library/nginx:latest`.

use std::fmt;
use std::str::FromStr;

use anyhow::{Result, ensure};
use protocol::error::{Code, ContextWithCode};

use super::Digest;
use crate::support::id;

pub const DOCKER_HUB: &str = "docker.io";

#[derive(Clone, Debug, PartialEq)]
pub struct Reference {
    pub registry: String,
    pub repository: String,
    pub version: Version,
}

/// Where a name has both, the digest decides and the tag is only a remark.
#[derive(Clone, Debug, PartialEq)]
pub enum Version {
    Tag(String),
    Digest(Digest),
}

impl Reference {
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
    let (name, digest) = text
        .split_once('@')
        .map_or((text, None), |(name, digest)| (name, Some(digest)));
    let (name, tag) = name
        .rsplit_once(':')
        .filter(|(_, tag)| !tag.contains('/'))
        .unwrap_or((name, "latest"));
    let is_host = |first: &str| {
        first == "localhost"
            || first.contains(|it: char| it == '.' || it == ':' || it.is_uppercase())
    };
    let (registry, path) = name
        .split_once('/')
        .filter(|(first, _)| is_host(first))
        .unwrap_or((DOCKER_HUB, name));
    let registry = if registry == "index.docker.io" {
        DOCKER_HUB
    } else {
        registry
    };

    // Docker's grammar also lets a host through that reads as a part of a path, such as `my_host.lan`.
    let is_valid_host = is_registry(registry) || is_path_part(registry);
    ensure!(
        is_valid_host,
        "the registry must be a host name or an address, with an optional port"
    );
    ensure!(
        path.split('/').all(is_path_part),
        "the repository must be lower-case words between slashes"
    );
    let library = if registry == DOCKER_HUB && !path.contains('/') {
        "library/"
    } else {
        ""
    };
    let repository = format!("{library}{path}");
    ensure!(
        repository.len() <= 255,
        "the repository's full name must have at most 255 characters"
    );
    let tag_letters = tag
        .bytes()
        .all(|byte| byte.is_ascii_alphanumeric() || b"_.-".contains(&byte));
    ensure!(
        tag_letters && (1..=128).contains(&tag.len()) && !tag.starts_with(['.', '-']),
        "the tag is not valid"
    );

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

fn is_registry(text: &str) -> bool {
    let host = text
        .rsplit_once(':')
        .filter(|(_, port)| port.parse::<u16>().is_ok())
        .map_or(text, |(host, _)| host);
    if let Some(address) = host
        .strip_prefix('[')
        .and_then(|rest| rest.strip_suffix(']'))
    {
        return address.parse::<std::net::Ipv6Addr>().is_ok();
    }
    host.split('.').all(|label| {
        !label.is_empty()
            && label
                .bytes()
                .all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
    })
}

fn is_path_part(part: &str) -> bool {
    let is_letter = |it: char| it.is_ascii_lowercase() || it.is_ascii_digit();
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
        let separator = if matches!(self.version, Version::Tag(_)) {
            ':'
        } else {
            '@'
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
