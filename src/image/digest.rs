//! Content digests. One that exists has been checked, and is safe in a path or a URL.

use std::fmt;
use std::io::{self, Read};
use std::str::FromStr;

use anyhow::Result;
use aws_lc_rs::digest::{Algorithm, Context, SHA256, SHA384, SHA512};
use protocol::bail_with_code;
use serde::{Deserialize, Serialize};

use crate::support::id;

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Digest(String);

impl Digest {
    pub fn of(bytes: &[u8]) -> Self {
        Self::from_hash(aws_lc_rs::digest::digest(&SHA256, bytes))
    }

    pub fn of_stream(stream: impl Read) -> io::Result<Self> {
        let mut hashing = Verifying::new(stream, &Self::of(&[]));
        io::copy(&mut hashing, &mut io::sink()).map(|_| Self::from_hash(hashing.hash.finish()))
    }

    fn from_hash(hash: aws_lc_rs::digest::Digest) -> Self {
        Self(format!(
            "sha{}:{}",
            hash.as_ref().len() * 8,
            id::hex(hash.as_ref())
        ))
    }

    pub fn hex(&self) -> &str {
        self.0.split_once(':').map_or("", |(_, hex)| hex)
    }

    fn algorithm(&self) -> &'static Algorithm {
        match self.0.split_once(':') {
            Some(("sha384", _)) => &SHA384,
            Some(("sha512", _)) => &SHA512,
            _ => &SHA256,
        }
    }

    pub fn verify(&self, bytes: &[u8]) -> Result<()> {
        self.expect(aws_lc_rs::digest::digest(self.algorithm(), bytes))
    }

    fn expect(&self, hash: aws_lc_rs::digest::Digest) -> Result<()> {
        let actual = Self::from_hash(hash);
        if actual != *self {
            bail_with_code!(DataLoss, "the content has the digest {actual}, not {self}");
        }
        Ok(())
    }

    /// A layer's chain ID, which names it together with all below it.
    pub fn on_top_of(&self, below: Option<&Self>) -> Self {
        below.map_or_else(
            || self.clone(),
            |below| Self::of(format!("{below} {self}").as_bytes()),
        )
    }
}

impl FromStr for Digest {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        match text
            .split_once(':')
            .map(|(algorithm, hex)| (algorithm, hex.len(), id::is_hex(hex)))
        {
            Some(("sha256", 64, true) | ("sha384", 96, true) | ("sha512", 128, true)) => {
                Ok(Self(text.into()))
            }
            _ => bail_with_code!(
                InvalidArgument,
                "{text:?} is not a sha256, sha384 or sha512 digest"
            ),
        }
    }
}

impl TryFrom<String> for Digest {
    type Error = anyhow::Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// Hashes what is read through it.
pub struct Verifying<R> {
    inner: R,
    hash: Context,
    expected: Digest,
}

impl<R: Read> Verifying<R> {
    pub fn new(inner: R, expected: &Digest) -> Self {
        Self {
            inner,
            hash: Context::new(expected.algorithm()),
            expected: expected.clone(),
        }
    }

    /// Reads the rest, and compares.
    pub fn finish(mut self) -> Result<()> {
        io::copy(&mut self, &mut io::sink())?;
        self.expected.expect(self.hash.finish())
    }
}

impl<R: Read> Read for Verifying<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.inner.read(buffer)?;
        self.hash.update(&buffer[..length]);
        Ok(length)
    }
}
