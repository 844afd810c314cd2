//! Content digests, and checking content against them.

use std::fmt;
use std::io::{self, Read};
use std::str::FromStr;

use anyhow::Result;
use aws_lc_rs::digest::{Algorithm, Context, SHA256, SHA384, SHA512};
use protocol::bail_with_code;
use serde::{Deserialize, Serialize};

use crate::support::id;

/// A digest in the form `ALGORITHM:HEX`. Its form has been checked, so it is safe in a path or a
/// URL.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Digest(String);

impl Digest {
    /// Returns the SHA-256 digest of `bytes`.
    pub fn of(bytes: &[u8]) -> Self {
        Self::from_hash(aws_lc_rs::digest::digest(&SHA256, bytes))
    }

    /// Reads `stream` to its end, and returns its SHA-256 digest.
    pub fn of_stream(stream: impl Read) -> io::Result<Self> {
        let mut hashing = Verifying::new(stream, &Self::of(&[]));
        io::copy(&mut hashing, &mut io::sink())?;
        Ok(Self::from_hash(hashing.check.hash.finish()))
    }

    fn from_hash(hash: aws_lc_rs::digest::Digest) -> Self {
        Self(format!(
            "sha{}:{}",
            hash.as_ref().len() * 8,
            hex::encode(hash)
        ))
    }

    /// Returns the digits, without the algorithm's name.
    pub fn hex(&self) -> &str {
        self.0.split_once(':').map_or("", |(_, hex)| hex)
    }

    /// Returns the name of the algorithm, such as `sha256`.
    pub fn algorithm_name(&self) -> &str {
        self.0.split_once(':').map_or("", |(name, _)| name)
    }

    fn algorithm(&self) -> &'static Algorithm {
        match self.algorithm_name() {
            "sha384" => &SHA384,
            "sha512" => &SHA512,
            _ => &SHA256,
        }
    }

    /// Fails with `DataLoss` unless `bytes` have this digest.
    pub fn verify(&self, bytes: &[u8]) -> Result<()> {
        self.compare(aws_lc_rs::digest::digest(self.algorithm(), bytes))
    }

    fn compare(&self, hash: aws_lc_rs::digest::Digest) -> Result<()> {
        let actual = Self::from_hash(hash);
        if actual != *self {
            bail_with_code!(DataLoss, "the content has the digest {actual}, not {self}");
        }
        Ok(())
    }

    /// Returns the chain ID of the layer with this diff ID, given the chain ID of the layer below.
    /// A chain ID names a layer together with all of those below it.
    pub fn on_top_of(&self, below: Option<&Self>) -> Self {
        match below {
            Some(below) => Self::of(format!("{below} {self}").as_bytes()),
            None => self.clone(),
        }
    }
}

impl FromStr for Digest {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let (algorithm, hex) = text.split_once(':').unwrap_or_default();
        let is_known = matches!(
            (algorithm, hex.len()),
            ("sha256", 64) | ("sha384", 96) | ("sha512", 128)
        );
        if !is_known || !id::is_hex(hex) {
            bail_with_code!(
                InvalidArgument,
                "{text:?} is not a sha256, sha384 or sha512 digest"
            );
        }
        Ok(Self(text.into()))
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

/// Checks content against a digest, a piece at a time.
pub struct Check {
    hash: Context,
    expected: Digest,
}

impl Check {
    /// Starts to hash with the algorithm of `expected`.
    pub fn new(expected: &Digest) -> Self {
        Self {
            hash: Context::new(expected.algorithm()),
            expected: expected.clone(),
        }
    }

    /// Hashes the next piece.
    pub fn add(&mut self, bytes: &[u8]) {
        self.hash.update(bytes);
    }

    /// Fails with `DataLoss` unless the whole has the expected digest.
    pub fn finish(self) -> Result<()> {
        self.expected.compare(self.hash.finish())
    }
}

/// A reader that hashes what passes through it.
pub struct Verifying<R> {
    inner: R,
    check: Check,
}

impl<R: Read> Verifying<R> {
    /// Wraps `inner`, and hashes it with the algorithm of `expected`.
    pub fn new(inner: R, expected: &Digest) -> Self {
        Self {
            inner,
            check: Check::new(expected),
        }
    }

    /// Reads the rest, and fails with `DataLoss` unless the whole has the expected digest.
    pub fn finish(mut self) -> Result<()> {
        io::copy(&mut self, &mut io::sink())?;
        self.check.finish()
    }
}

impl<R: Read> Read for Verifying<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.inner.read(buffer)?;
        self.check.add(&buffer[..length]);
        Ok(length)
    }
}
