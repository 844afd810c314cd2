//! The values that do not fit in a tar header: PAX records and GNU's long names.

use anyhow::{Context, Result};

/// A key and its value.
type Record = (Vec<u8>, Vec<u8>);

/// The extended values of one entry.
#[derive(Default)]
pub struct Records {
    pax: Vec<Record>,
    long_names: Vec<Record>,
}

impl Records {
    /// Reads the body of a PAX header. As in Go, its records replace those of an earlier one.
    pub fn set_pax(&mut self, mut body: &[u8]) -> Result<()> {
        self.pax.clear();
        while !body.is_empty() {
            let record = take_record(&mut body).context("a PAX record is malformed")?;
            self.pax.push(record);
        }
        Ok(())
    }

    /// Stores a GNU long name under the PAX key that has the same meaning.
    pub fn add_name(&mut self, key: &str, body: &[u8]) {
        let name = split_at(body, 0).map_or(body, |(name, _)| name);
        self.long_names.push((key.into(), name.into()));
    }

    /// Returns the value of `key`. A long name wins over a PAX record. Of several of one kind the
    /// last counts, and if that is empty it is treated as absent.
    pub fn get(&self, key: &str) -> Option<&[u8]> {
        for records in [&self.long_names, &self.pax] {
            if let Some((_, value)) = records.iter().rfind(|(name, _)| name == key.as_bytes())
                && !value.is_empty()
            {
                return Some(value);
            }
        }
        None
    }

    /// Returns the PAX records whose keys start with `prefix`, in order and without the prefix.
    pub fn with_prefix(&self, prefix: &str) -> impl Iterator<Item = (&[u8], &[u8])> {
        self.pax.iter().filter_map(move |(key, value)| {
            Some((key.strip_prefix(prefix.as_bytes())?, value.as_slice()))
        })
    }
}

/// Takes one record off the front of `body`. A record is `LENGTH KEY=VALUE` and a newline. The
/// length counts all of that, and the value may hold any byte.
fn take_record(body: &mut &[u8]) -> Option<Record> {
    let (digits, _) = split_at(body, b' ')?;
    let length = usize::try_from(decimal(digits).ok()?).ok()?;
    let record = body.split_off(..length)?;
    let assignment = record.get(digits.len() + 1..)?.strip_suffix(b"\n")?;
    let (key, value) = split_at(assignment, b'=')?;
    Some((key.into(), value.into()))
}

/// Reads an unsigned decimal number.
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
