//! The tokens in streaming URLs: random, good for one use, and short-lived.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use anyhow::Result;
use parking_lot::Mutex;
use protocol::bail_with_code;

use crate::support::id;

const LIFETIME: Duration = Duration::from_secs(60);
const MAX_PENDING: usize = 1000;

pub struct Tickets<T>(Mutex<HashMap<String, (Instant, T)>>);

impl<T> Default for Tickets<T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<T> Tickets<T> {
    pub fn issue(&self, purpose: T) -> Result<String> {
        let (mut pending, token) = (self.0.lock(), id::random()?);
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

    pub fn redeem(&self, token: &str) -> Option<T> {
        self.0
            .lock()
            .remove(token)
            .filter(|(issued, _)| issued.elapsed() < LIFETIME)
            .map(|(_, purpose)| purpose)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_ticket_works_once_and_not_for_long() {
        let tickets = Tickets::default();
        let tokens: Vec<_> = (0..MAX_PENDING)
            .map(|index| tickets.issue(index).unwrap())
            .collect();
        assert!(tickets.issue(0).is_err());
        assert_eq!(
            [&tokens[7]; 2].map(|token| tickets.redeem(token)),
            [Some(7), None]
        );
        tickets
            .0
            .lock()
            .values_mut()
            .for_each(|(issued, _)| *issued -= LIFETIME);
        assert_eq!(tickets.redeem(&tokens[8]), None);
        assert!((0..5).all(|index| tickets.issue(index).is_ok()));
    }
}
