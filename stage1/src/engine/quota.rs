//! Limits how many of something a pod's clients may have at once.

use std::cell::Cell;
use std::rc::Rc;

/// A number of permits. Its clones share them.
#[derive(Clone)]
pub struct Quota {
    free: Rc<Cell<usize>>,
}

/// One of a quota's permits. Dropping it gives it back.
pub struct Permit {
    free: Rc<Cell<usize>>,
}

impl Quota {
    /// Creates a quota of `count` permits.
    pub fn new(count: usize) -> Self {
        Self {
            free: Rc::new(Cell::new(count)),
        }
    }

    /// Returns a permit, or `None` if all are taken.
    pub fn take(&self) -> Option<Permit> {
        self.free.set(self.free.get().checked_sub(1)?);
        Some(Permit {
            free: self.free.clone(),
        })
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.free.set(self.free.get() + 1);
    }
}
