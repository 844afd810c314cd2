//! Parses a spec, and skips the parts that the reader has no use for.
//!
//! Every start and every exec parses its app's spec. The seccomp profile is most of that text and
//! has hundreds of strings, and a stage1 never needs it, since it is sent the compiled filter.

use std::fmt;
use std::marker::PhantomData;

use oci_spec::runtime::{Linux, LinuxIntelRdt, LinuxMemoryPolicy, LinuxNamespace, Process, Spec};
use serde::de::value::{MapAccessDeserializer, StrDeserializer};
use serde::de::{Deserialize, DeserializeSeed, Deserializer, IgnoredAny, MapAccess, Visitor};

/// Returns the spec in `json`, without its seccomp profile.
pub fn parse(json: &[u8]) -> serde_json::Result<Spec> {
    let split: Split<Spec, Split<Linux, IgnoredAny>> = serde_json::from_slice(json)?;
    let mut spec = split.rest;
    spec.set_linux(split.taken.map(|linux| linux.rest));
    Ok(spec)
}

/// Returns a spec that has only those parts of `json` that an exec needs.
pub fn parse_for_exec(json: &[u8]) -> serde_json::Result<Spec> {
    #[derive(serde::Deserialize)]
    struct SpecParts {
        process: Option<Process>,
        linux: Option<LinuxParts>,
    }

    #[derive(Default, serde::Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct LinuxParts {
        namespaces: Option<Vec<LinuxNamespace>>,
        intel_rdt: Option<LinuxIntelRdt>,
        memory_policy: Option<LinuxMemoryPolicy>,
    }

    let parts: SpecParts = serde_json::from_slice(json)?;
    let linux_parts = parts.linux.unwrap_or_default();

    // These types' defaults are not empty, but describe a sample container.
    let mut spec = parse(br#"{"linux": {}}"#)?;
    spec.set_process(parts.process);
    if let Some(linux) = spec.linux_mut() {
        linux.set_namespaces(linux_parts.namespaces);
        linux.set_intel_rdt(linux_parts.intel_rdt);
        linux.set_memory_policy(linux_parts.memory_policy);
    }
    Ok(spec)
}

/// An object of which one field is parsed apart from the others.
trait HasFieldToTake {
    const KEY: &str;
}

impl HasFieldToTake for Spec {
    const KEY: &str = "linux";
}

impl HasFieldToTake for Linux {
    const KEY: &str = "seccomp";
}

/// An object `T` without the field [`HasFieldToTake::KEY`], and that field's value as a `V`.
struct Split<T, V> {
    rest: T,
    taken: Option<V>,
}

impl<'de, T, V> Deserialize<'de> for Split<T, V>
where
    T: Deserialize<'de> + HasFieldToTake,
    V: Deserialize<'de>,
{
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(SplitVisitor(PhantomData))
    }
}

struct SplitVisitor<T, V>(PhantomData<(T, V)>);

impl<'de, T, V> Visitor<'de> for SplitVisitor<T, V>
where
    T: Deserialize<'de> + HasFieldToTake,
    V: Deserialize<'de>,
{
    type Value = Split<T, V>;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, fields: A) -> Result<Self::Value, A::Error> {
        let mut others = OtherFields {
            fields,
            key_to_take: T::KEY,
            taken: None,
        };
        let rest = T::deserialize(MapAccessDeserializer::new(&mut others))?;
        Ok(Split {
            rest,
            taken: others.taken,
        })
    }
}

/// Passes on all of an object's fields but one, whose value it keeps.
struct OtherFields<A, V> {
    fields: A,
    key_to_take: &'static str,
    taken: Option<V>,
}

impl<'de, A: MapAccess<'de>, V: Deserialize<'de>> MapAccess<'de> for OtherFields<A, V> {
    type Error = A::Error;

    fn next_key_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, A::Error> {
        while let Some(key) = self.fields.next_key::<String>()? {
            if key != self.key_to_take {
                return seed.deserialize(StrDeserializer::new(&key)).map(Some);
            }
            self.taken = self.fields.next_value()?;
        }
        Ok(None)
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value, A::Error> {
        self.fields.next_value_seed(seed)
    }
}

#[cfg(test)]
mod tests {
    use oci_spec::runtime::LinuxSeccomp;

    use super::*;

    #[test]
    fn all_but_the_profile_is_kept() {
        let expected = Spec::default();
        let mut written = expected.clone();
        let linux = written.linux_mut().as_mut().unwrap();
        linux.set_seccomp(Some(LinuxSeccomp::default()));

        for spec in [&written, &expected] {
            assert_eq!(parse(&serde_json::to_vec(spec).unwrap()).unwrap(), expected);
        }
    }

    #[test]
    fn an_exec_gets_the_process_the_namespaces_and_the_resctrl_class() {
        let mut written = Spec::default();
        let linux = written.linux_mut().as_mut().unwrap();
        linux.set_intel_rdt(Some(LinuxIntelRdt::default()));
        let linux = linux.clone();

        let spec = parse_for_exec(&serde_json::to_vec(&written).unwrap()).unwrap();
        let parsed_linux = spec.linux().as_ref().unwrap();
        assert_eq!(spec.process(), written.process());
        assert_eq!(parsed_linux.namespaces(), linux.namespaces());
        assert_eq!(parsed_linux.intel_rdt(), linux.intel_rdt());
        assert_eq!(*spec.mounts(), None);
    }

    #[test]
    fn the_linux_section_may_be_missing_but_not_malformed() {
        assert_eq!(*parse(b"{}").unwrap().linux(), None);
        assert_eq!(*parse(br#"{"linux": null}"#).unwrap().linux(), None);
        parse(br#"{"linux": {"namespaces": 1}}"#).unwrap_err();
    }
}
