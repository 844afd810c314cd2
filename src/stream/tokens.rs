//! The tokens in streaming URLs. Each is random, works once, and expires soon.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use anyhow::Result;
use parking_lot::Mutex;
use protocol::bail_with_code;

use crate::support::id;

const LIFETIME: Duration = Duration::from_secs(60);
const MAX_PENDING: usize = 1000;

/// The tokens that have not been used yet, each with its time of issue and its purpose.
pub struct StreamTokens<T>(Mutex<HashMap<String, (Instant, T)>>);

impl<T> Default for StreamTokens<T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<T> StreamTokens<T> {
    /// Returns a new token for `purpose`. Fails if too many tokens are waiting to be used.
    pub fn issue(&self, purpose: T) -> Result<String> {
        let mut pending = self.0.lock();
        let token = id::random()?;

        pending.retain(|_, (issued, _)| issued.elapsed() < LIFETIME);
        if pending.len() == MAX_PENDING {
            bail_with_code!(
                ResourceExhausted,
                "{MAX_PENDING} streams are waiting to be opened already"
            );
        }
        pending.insert(token.clone(), (Instant::now(), purpose));
        Ok(token)
    }

    /// Uses up a token, and returns its purpose. Returns `None` if it is unknown or has expired.
    pub fn redeem(&self, token: &str) -> Option<T> {
        let mut pending = self.0.lock();
        let (issued, purpose) = pending.remove(token)?;
        if issued.elapsed() < LIFETIME {
            Some(purpose)
        } else {
            None
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_works_once_and_not_for_long() {
        let pending = StreamTokens::default();
        let tokens: Vec<_> = (0..MAX_PENDING)
            .map(|index| pending.issue(index).unwrap())
            .collect();
        assert!(pending.issue(0).is_err());
        assert_eq!(
            [&tokens[7]; 2].map(|token| pending.redeem(token)),
            [Some(7), None]
        );
        for (issued, _) in pending.0.lock().values_mut() {
            *issued -= LIFETIME;
        }
        assert_eq!(pending.redeem(&tokens[8]), None);
        assert!((0..5).all(|index| pending.issue(index).is_ok()));
    }
}
