//! Platforms, and which of them this machine can run.

use std::fmt;
use std::str::FromStr;

use protocol::bail_with_code;
use serde::Deserialize;

/// The operating system and processor that an image is for, in Go's spelling.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
pub struct Platform {
    pub os: String,
    pub architecture: String,
    pub variant: String,
    /// What else the image needs of the host.
    #[serde(rename = "os.features")]
    pub os_features: Vec<String>,
}

impl Platform {
    /// Returns the platforms that this machine can run, best first.
    pub fn native() -> Vec<Self> {
        let machine = rustix::system::uname();
        Self::runnable_on(std::env::consts::ARCH, &machine.machine().to_string_lossy())
    }

    fn runnable_on(target: &str, machine: &str) -> Vec<Self> {
        let arm = [("arm", "v8"), ("arm", "v7"), ("arm", "v6"), ("arm", "v5")];
        let choices: &[_] = match target {
            "x86_64" => &[("amd64", ""), ("386", "")],
            "x86" => &[("386", "")],
            "aarch64" => &[("arm64", ""), arm[0], arm[1], arm[2], arm[3]],
            "arm" if machine.starts_with("armv5") => &arm[3..],
            "arm" if machine.starts_with("armv6") => &arm[2..],
            "arm" if machine.starts_with("armv7") => &arm[1..],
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
            os_features: Vec::new(),
        };
        choices.iter().map(platform).collect()
    }

    /// Returns this platform's position in `runnable`, allowing for its other spellings.
    pub fn rank(&self, runnable: &[Self]) -> Option<usize> {
        if !self.os.is_empty() && !self.os.eq_ignore_ascii_case("linux") {
            return None;
        }

        let wanted = self.in_usual_spelling();
        runnable
            .iter()
            .position(|native| native.in_usual_spelling() == wanted)
    }

    /// Returns the architecture and the variant.
    fn in_usual_spelling(&self) -> (String, String) {
        let architecture = self.architecture.to_lowercase();
        let variant = self.variant.to_lowercase();
        let (architecture, variant) = match (architecture.as_str(), variant.as_str()) {
            ("amd64" | "x86_64" | "x86-64", "" | "v1") => ("amd64", ""),
            ("i386", _) => ("386", ""),
            ("arm64" | "aarch64", "" | "8" | "v8" | "v8.0") => ("arm64", ""),
            ("arm", "8") => ("arm", "v8"),
            ("arm", "" | "7") | ("armhf", _) => ("arm", "v7"),
            ("arm", "6") | ("armel", _) => ("arm", "v6"),
            ("arm", "5") => ("arm", "v5"),
            other => other,
        };
        (architecture.into(), variant.into())
    }
}

impl FromStr for Platform {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        let (architecture, variant) = match Vec::from_iter(text.split('/'))[..] {
            ["linux", architecture] => (architecture, ""),
            ["linux", architecture, variant] => (architecture, variant),
            _ => bail_with_code!(
                InvalidArgument,
                "write the platform {text:?} like linux/arm64 or linux/arm/v7"
            ),
        };
        Ok(Self {
            os: "linux".into(),
            architecture: architecture.into(),
            variant: variant.into(),
            os_features: Vec::new(),
        })
    }
}

impl fmt::Display for Platform {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let slash = if self.variant.is_empty() { "" } else { "/" };
        write!(
            f,
            "{}/{}{slash}{}",
            self.os, self.architecture, self.variant
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rank(target: &str, machine: &str, offered: &str) -> Option<usize> {
        let mut parts = offered.split('/').map(String::from);
        let mut next = || parts.next().unwrap_or_default();
        Platform {
            os: next(),
            architecture: next(),
            variant: next(),
            ..Platform::default()
        }
        .rank(&Platform::runnable_on(target, machine))
    }

    #[test]
    fn the_native_variant_comes_first_and_newer_ones_never() {
        assert_eq!(rank("aarch64", "aarch64", "linux/arm64/v8"), Some(0));
        assert_eq!(rank("aarch64", "aarch64", "linux/arm/8"), Some(1));
        assert_eq!(rank("aarch64", "aarch64", "linux/armhf"), Some(2));
        assert_eq!(rank("x86_64", "x86_64", "/X86-64"), Some(0));
        assert_eq!(rank("x86_64", "x86_64", "linux/i386"), Some(1));
        assert_eq!(rank("arm", "armv6l", "linux/arm/v7"), None);
        assert_eq!(rank("x86_64", "x86_64", "linux/amd64/v3"), None);
        assert_eq!(rank("x86_64", "x86_64", "windows/amd64"), None);
        assert_eq!(rank("s390x", "s390x", "linux/s390x"), Some(0));
    }
}
