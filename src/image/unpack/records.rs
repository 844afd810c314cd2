//! What does not fit in a tar header: PAX records, and GNU's long names under PAX's keys.

use anyhow::{Context, Result};

type Record = (Vec<u8>, Vec<u8>);

#[derive(Default)]
pub struct Records {
    pax: Vec<Record>,
    long_names: Vec<Record>,
}

impl Records {
    /// Each is `LENGTH KEY=VALUE` and a newline, where the length counts all of that, and a value may hold any byte.
    /// As in Go, they take the place of an earlier PAX header's.
    pub fn set_pax(&mut self, mut body: &[u8]) -> Result<()> {
        self.pax.clear();
        while !body.is_empty() {
            let mut next = || {
                let (digits, _) = split_at(body, b' ')?;
                let record = body.split_off(..usize::try_from(decimal(digits).ok()?).ok()?)?;
                split_at(record.get(digits.len() + 1..)?.strip_suffix(b"\n")?, b'=')
            };
            let (key, value) = next().context("a PAX record is malformed")?;
            self.pax.push((key.into(), value.into()));
        }
        Ok(())
    }

    pub fn add_name(&mut self, key: &str, body: &[u8]) {
        self.long_names.push((
            key.into(),
            split_at(body, 0).map_or(body, |(name, _)| name).into(),
        ));
    }

    /// The last one holds, and an empty one says nothing. A long name wins over a PAX record.
    pub fn get(&self, key: &str) -> Option<&[u8]> {
        [&self.long_names, &self.pax]
            .into_iter()
            .find_map(|records| {
                let found = records.iter().rfind(|(its, _)| its == key.as_bytes());
                found
                    .map(|(_, value)| value.as_slice())
                    .filter(|value| !value.is_empty())
            })
    }

    /// In order, with the rest of each key.
    pub fn with_prefix(&self, prefix: &str) -> impl Iterator<Item = (&[u8], &[u8])> {
        self.pax.iter().filter_map(move |(key, value)| {
            Some((key.strip_prefix(prefix.as_bytes())?, value.as_slice()))
        })
    }
}

pub fn decimal(digits: &[u8]) -> Result<u64> {
    str::from_utf8(digits)
        .ok()
        .and_then(|text| text.parse().ok())
        .context("a number in its headers is malformed")
}

fn split_at(bytes: &[u8], separator: u8) -> Option<(&[u8], &[u8])> {
    let at = bytes.iter().position(|byte| *byte == separator)?;
    Some((&bytes[..at], &bytes[at + 1..]))
}
