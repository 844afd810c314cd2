//! Reads containers-policy.json(5), the format of CRI-O and Podman.
//!
//! As there, an unknown or a repeated key makes the whole file invalid, since it may have been meant
//! to restrict something.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::identity::SignedIdentity;
use super::key::Key;
use crate::image::Reference;
use crate::support::go::Ordered;
use crate::support::text;

/// The transport that stands for registries.
const DOCKER: &str = "docker";

/// A whole policy file.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Policy {
    default: Vec<Requirement>,
    /// The requirements by transport, and then by scope.
    #[serde(default)]
    transports: Ordered<Ordered<Vec<Requirement>>>,
    #[serde(rename = "$schema")]
    _schema: Option<IgnoredAny>,
}

/// One condition. An image must meet all of those in its scope. The fields of a kind that nacelle
/// cannot check are not read.
#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "camelCase")]
pub enum Requirement {
    InsecureAcceptAnything(NoFields),
    Reject(NoFields),
    SignedBy {},
    SignedBaseLayer {},
    SigstoreSigned(Box<Sigstore>),
}

/// The content of a requirement that has only its type.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct NoFields {}

/// The fields of a `sigstoreSigned`.
#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Sigstore {
    key_path: Option<PathBuf>,
    key_paths: Option<Vec<PathBuf>>,
    key_data: Option<String>,
    key_datas: Option<Vec<String>>,
    fulcio: Option<IgnoredAny>,
    pki: Option<IgnoredAny>,
    rekor_public_key_path: Option<IgnoredAny>,
    rekor_public_key_paths: Option<IgnoredAny>,
    rekor_public_key_data: Option<IgnoredAny>,
    rekor_public_key_datas: Option<IgnoredAny>,
    #[serde(default)]
    pub signed_identity: SignedIdentity,
}

impl Policy {
    /// Reads and checks a file.
    pub fn read(file: &Path) -> Result<Self> {
        let action = || format!("read {}", file.display());
        Self::parse(&text::read(file).with_context(action)?).with_context(action)
    }

    fn parse(json: &str) -> Result<Self> {
        let policy: Self = serde_json::from_str(json)?;
        check_list("default", &policy.default)?;
        check_unique(&policy.transports)?;
        for (_, scopes) in &policy.transports.0 {
            check_unique(scopes)?;
            for (scope, requirements) in &scopes.0 {
                check_list(scope, requirements)?;
            }
        }
        Ok(policy)
    }

    /// Returns the requirements of the most specific scope that has `name`.
    pub fn requirements_for(&self, name: Option<&Reference>) -> &[Requirement] {
        if let Some(scopes) = find(&self.transports, DOCKER) {
            let mut candidates = name.map(scopes_of).unwrap_or_default();
            candidates.push(String::new());
            if let Some(found) = candidates.iter().find_map(|scope| find(scopes, scope)) {
                return found;
            }
        }
        &self.default
    }

    /// Returns every requirement that can apply to an image from a registry.
    pub fn all_requirements(&self) -> impl Iterator<Item = &Requirement> {
        let scopes = find(&self.transports, DOCKER).map_or(&[][..], |scopes| &scopes.0);
        let scoped = scopes.iter().flat_map(|(_, requirements)| requirements);
        self.default.iter().chain(scoped)
    }
}

fn find<'a, T>(map: &'a Ordered<T>, wanted: &str) -> Option<&'a T> {
    let (_, value) = map.0.iter().find(|(key, _)| key == wanted)?;
    Some(value)
}

fn check_unique<T>(map: &Ordered<T>) -> Result<()> {
    let mut seen = BTreeSet::new();
    for (key, _) in &map.0 {
        ensure!(seen.insert(key), "the key {key:?} is given twice");
    }
    Ok(())
}

fn check_list(scope: &str, requirements: &[Requirement]) -> Result<()> {
    ensure!(!requirements.is_empty(), "{scope:?} has no requirements");
    for requirement in requirements {
        if let Requirement::SigstoreSigned(sigstore) = requirement {
            sigstore.check().with_context(|| format!("in {scope:?}"))?;
        }
    }
    Ok(())
}

/// Returns the scopes that have `name`, from the most specific to the least.
fn scopes_of(name: &Reference) -> Vec<String> {
    let mut scopes = vec![name.to_string()];
    let repository = name.full_repository();
    let mut path = repository.as_str();
    scopes.push(path.into());
    while let Some((parent, _)) = path.rsplit_once('/') {
        scopes.push(parent.into());
        path = parent;
    }

    // A wildcard has no port.
    let mut host = path.split(':').next().unwrap_or(path);
    while let Some((_, domain)) = host.split_once('.') {
        scopes.push(format!("*.{domain}"));
        host = domain;
    }
    scopes
}

impl Requirement {
    /// Returns the name of what nacelle cannot check in this requirement, if there is anything.
    pub fn uncheckable_part(&self) -> Option<&'static str> {
        match self {
            Self::InsecureAcceptAnything(_) | Self::Reject(_) => None,
            Self::SignedBy {} => Some("signedBy"),
            Self::SignedBaseLayer {} => Some("signedBaseLayer"),
            Self::SigstoreSigned(sigstore) => sigstore.uncheckable_field(),
        }
    }
}

impl Sigstore {
    fn check(&self) -> Result<()> {
        let given = [
            self.key_path.is_some(),
            self.key_paths.is_some(),
            self.key_data.is_some(),
            self.key_datas.is_some(),
            self.fulcio.is_some(),
            self.pki.is_some(),
        ];
        ensure!(
            given.into_iter().filter(|is_given| *is_given).count() == 1,
            "sigstoreSigned takes exactly one of keyPath, keyPaths, keyData, keyDatas, fulcio and pki"
        );
        let is_empty = self.key_paths.as_ref().is_some_and(Vec::is_empty)
            || self.key_datas.as_ref().is_some_and(Vec::is_empty);
        ensure!(!is_empty, "sigstoreSigned has an empty list of keys");
        self.signed_identity.check_fields()
    }

    /// Returns the name of a field that asks for more than a key's signature, if there is one.
    fn uncheckable_field(&self) -> Option<&'static str> {
        let fields = [
            ("fulcio", &self.fulcio),
            ("pki", &self.pki),
            ("rekorPublicKeyPath", &self.rekor_public_key_path),
            ("rekorPublicKeyPaths", &self.rekor_public_key_paths),
            ("rekorPublicKeyData", &self.rekor_public_key_data),
            ("rekorPublicKeyDatas", &self.rekor_public_key_datas),
        ];
        let (name, _) = fields.into_iter().find(|(_, value)| value.is_some())?;
        Some(name)
    }

    /// Reads the keys.
    pub fn read_keys(&self) -> Result<Vec<Key>> {
        let mut keys = Vec::new();
        for path in self.key_path.iter().chain(self.key_paths.iter().flatten()) {
            let action = || format!("read the key {}", path.display());
            let pem = text::read(path).with_context(action)?;
            keys.push(Key::from_pem(pem.as_bytes()).with_context(action)?);
        }
        for data in self.key_data.iter().chain(self.key_datas.iter().flatten()) {
            let action = "read keyData, which is a key's file in base64";
            let pem = BASE64_STANDARD.decode(data.replace(['\r', '\n'], ""));
            keys.push(Key::from_pem(&pem.context(action)?).context(action)?);
        }
        Ok(keys)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn scopes_go_from_the_whole_name_to_the_widest_domain() {
        let name = "a.b.example:5000/team/app:v1".parse().unwrap();
        let expected = [
            "a.b.example:5000/team/app:v1",
            "a.b.example:5000/team/app",
            "a.b.example:5000/team",
            "a.b.example:5000",
            "*.b.example",
            "*.example",
        ];
        assert_eq!(scopes_of(&name), expected);
        assert_eq!(scopes_of(&"nginx".parse().unwrap())[2], "docker.io/library");
    }

    #[test]
    fn a_mistake_makes_the_whole_file_invalid() {
        let with_default = |list: &str| format!(r#"{{"default": [{list}]}}"#);
        let reject = r#"[{"type": "reject"}]"#;
        for (json, phrase) in [
            ("{}".into(), "missing field `default`"),
            (with_default(""), "has no requirements"),
            (with_default(r#"{"type": "Reject"}"#), "unknown variant"),
            (
                with_default(r#"{"type": "reject", "a": 1}"#),
                "unknown field `a`",
            ),
            (
                with_default(r#"{"type": "reject", "type": "reject"}"#),
                "duplicate field",
            ),
            (
                with_default(r#"{"type": "sigstoreSigned"}"#),
                "exactly one of",
            ),
            (
                with_default(r#"{"type": "sigstoreSigned", "keyPaths": []}"#),
                "empty list",
            ),
            (
                with_default(r#"{"type": "sigstoreSigned", "keypath": "/k"}"#),
                "unknown field",
            ),
            (
                format!(r#"{{"default": {reject}, "default": {reject}}}"#),
                "duplicate field",
            ),
            (
                format!(
                    r#"{{"default": {reject}, "transports": {{"docker": {{"a": {reject}, "a": {reject}}}}}}}"#
                ),
                "given twice",
            ),
        ] {
            let error = format!("{:#}", Policy::parse(&json).err().unwrap());
            assert!(error.contains(phrase), "{json}: {error}");
        }
    }
}
