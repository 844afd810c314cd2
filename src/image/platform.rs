//! Choosing this machine's image from an index.

use std::fmt;

use serde::Deserialize;

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Platform {
    pub os: String,
    pub architecture: String,
    pub variant: String,
}

impl Platform {
    /// What this machine runs, best first, in Go's spelling.
    pub fn native() -> Vec<Self> {
        let machine = rustix::system::uname();
        Self::runnable_on(std::env::consts::ARCH, &machine.machine().to_string_lossy())
    }

    fn runnable_on(target: &str, machine: &str) -> Vec<Self> {
        let arm = [("arm", "v7"), ("arm", "v6"), ("arm", "v5")];
        let choices: &[_] = match target {
            "x86_64" => &[("amd64", ""), ("386", "")],
            "x86" => &[("386", "")],
            "aarch64" => &[("arm64", ""), arm[0], arm[1], arm[2]],
            "arm" if machine.starts_with("armv5") => &arm[2..],
            "arm" if machine.starts_with("armv6") => &arm[1..],
            "arm" => &arm,
            "powerpc64" if cfg!(target_endian = "little") => &[("ppc64le", "")],
            "powerpc64" => &[("ppc64", "")],
            "loongarch64" => &[("loong64", "")],
            other => &[(other, "")],
        };
        let platform = |(architecture, variant): &(&str, &str)| Self {
            os: "linux".into(),
            architecture: (*architecture).into(),
            variant: (*variant).into(),
        };
        choices.iter().map(platform).collect()
    }

    /// Its place in `runnable`, if it has one.
    pub fn rank(&self, runnable: &[Self]) -> Option<usize> {
        let (architecture, variant) = match (self.architecture.as_str(), self.variant.as_str()) {
            ("amd64" | "x86_64", "" | "v1") => ("amd64", ""),
            ("arm64" | "aarch64", "" | "8" | "v8" | "v8.0") => ("arm64", ""),
            ("arm", "" | "7") => ("arm", "v7"),
            other => other,
        };
        runnable.iter().position(|it| it.os == self.os && it.architecture == architecture && it.variant == variant)
    }
}

impl fmt::Display for Platform {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let slash = if self.variant.is_empty() { "" } else { "/" };
        write!(f, "{}/{}{slash}{}", self.os, self.architecture, self.variant)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rank(target: &str, machine: &str, offered: &str) -> Option<usize> {
        let mut parts = offered.split('/').map(String::from);
        let mut next = || parts.next().unwrap_or_default();
        Platform { os: next(), architecture: next(), variant: next() }.rank(&Platform::runnable_on(target, machine))
    }

    #[test]
    fn the_native_variant_comes_first_and_newer_ones_never() {
        assert_eq!(rank("aarch64", "aarch64", "linux/arm64/v8"), Some(0));
        assert_eq!(rank("aarch64", "aarch64", "linux/arm"), Some(1));
        assert_eq!(rank("arm", "armv6l", "linux/arm/v7"), None);
        assert_eq!(rank("x86_64", "x86_64", "linux/amd64/v3"), None);
        assert_eq!(rank("x86_64", "x86_64", "windows/amd64"), None);
        assert_eq!(rank("s390x", "s390x", "linux/s390x"), Some(0));
    }
}
