//! Turns a seed into a case that the API server would admit and kubelet could send.
//!
//! A case depends on the order in which its random numbers are drawn. Adding, removing or moving a
//! draw changes the case of every seed.

mod app;
mod image;
mod pod;
mod volumes;

use fastrand::Rng;

use super::case::Case;

/// This many neighbouring seeds get the same pod, so that a node starts it only once. That saves
/// much time in the test VM.
const SEEDS_PER_POD: u64 = 5;

/// A choice with its rarity. One with a rarity of 4 is kept in one case out of four.
type Candidate<T> = (u32, T);

/// Draws choices from a seeded random number generator.
struct Chooser(Rng);

/// Returns the case of a seed. The same seed always gives the same case.
pub fn case(seed: u64) -> Case {
    // The complement keeps the pod's random numbers apart from those of any app.
    let pod = Chooser::new(!(seed / SEEDS_PER_POD)).pod();
    let mut chooser = Chooser::new(seed);
    let app = chooser.app(&pod);
    let image = chooser.image();
    Case { pod, app, image }
}

impl Chooser {
    fn new(seed: u64) -> Self {
        Self(Rng::with_seed(seed))
    }

    /// Returns true once in `count` calls, on average.
    fn one_in(&mut self, count: u32) -> bool {
        self.0.u32(..count) == 0
    }

    fn pick<T: Copy>(&mut self, items: &[T]) -> T {
        items[self.0.usize(..items.len())]
    }

    /// Picks one of the items, as a `String`.
    fn text(&mut self, items: &[&str]) -> String {
        self.pick(items).into()
    }

    /// Picks up to two of the items. It may pick the same one twice.
    fn texts(&mut self, items: &[&str]) -> Vec<String> {
        (0..self.0.usize(..3)).map(|_| self.text(items)).collect()
    }

    /// Keeps or drops each candidate by its rarity.
    fn some_of<T>(&mut self, candidates: impl IntoIterator<Item = Candidate<T>>) -> Vec<T> {
        let mut kept = Vec::new();
        for (rarity, choice) in candidates {
            if self.one_in(rarity) {
                kept.push(choice);
            }
        }
        kept
    }
}
