//! Counts how often a keeper has restarted an app.

use std::time::Duration;

const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(300);

/// One app's restarts. The counts follow from the numbers of its attempts, since a call that fails
/// may or may not have made one.
#[derive(Default)]
pub struct Restarts {
    /// The last attempt that has ended.
    ended: u32,
    /// The last attempt that this keeper has asked for.
    expected: u32,
    /// The attempt from which the total counts.
    first: u32,
    /// The attempt from which the pause doubles.
    steady: u32,
}

impl Restarts {
    /// Notes the app's latest attempt, which has ended. If this keeper has not asked for it, it was
    /// started by hand, and the counts begin again.
    pub fn note_ended(&mut self, attempt: u32) {
        self.ended = attempt;
        if attempt > self.expected {
            self.expected = attempt;
            self.first = attempt;
            self.steady = attempt;
        }
    }

    /// Notes that the attempt has run for long enough to begin again with the first pause.
    pub fn note_steady(&mut self) {
        self.steady = self.ended;
    }

    /// Notes that the keeper is about to ask for the next attempt.
    pub fn expect_next(&mut self) {
        self.expected = self.ended.saturating_add(1);
    }

    /// Returns how often the app has been restarted.
    pub fn total(&self) -> u32 {
        self.ended.saturating_sub(self.first)
    }

    /// Returns how long the next attempt waits.
    pub fn pause(&self) -> Duration {
        let in_a_row = self.ended.saturating_sub(self.steady);
        let doubled = FIRST_PAUSE.saturating_mul(2_u32.saturating_pow(in_a_row));
        doubled.min(LONGEST_PAUSE)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn after(count: u32) -> Restarts {
        let mut restarts = Restarts::default();
        for attempt in 1..=count {
            restarts.expect_next();
            restarts.note_ended(attempt);
        }
        restarts
    }

    #[test]
    fn the_pause_doubles_up_to_five_minutes_until_a_steady_run() {
        let pauses = [0, 1, 8, 9, 100].map(|count| after(count).pause().as_secs());
        assert_eq!(pauses, [1, 2, 256, 300, 300]);

        let mut restarts = after(5);
        restarts.note_steady();
        assert_eq!((restarts.total(), restarts.pause()), (5, FIRST_PAUSE));
    }

    #[test]
    fn a_request_counts_only_if_it_has_made_an_attempt() {
        let mut restarts = after(2);
        restarts.expect_next();
        restarts.note_ended(2);
        assert_eq!(restarts.total(), 2);
        restarts.note_ended(3);
        assert_eq!(restarts.total(), 3);
    }

    #[test]
    fn a_start_by_hand_begins_the_counts_again() {
        let mut restarts = after(2);
        restarts.note_ended(3);
        assert_eq!((restarts.total(), restarts.pause()), (0, FIRST_PAUSE));
    }
}
