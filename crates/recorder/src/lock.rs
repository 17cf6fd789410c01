//! A lock that survives `fork`: it is one word, with no queue of waiters for the child to inherit.

use std::cell::UnsafeCell;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

pub struct Lock<T> {
    held: AtomicBool,
    value: UnsafeCell<T>,
}

// SAFETY: the value is reached only through a guard, and there is one guard at a time. The values
// kept here own all of their `Rc`s, and their raw pointers are addresses that any thread may use.
unsafe impl<T> Sync for Lock<T> {}

pub struct Guard<'a, T>(&'a Lock<T>);

impl<T> Lock<T> {
    pub const fn new(value: T) -> Self {
        Lock { held: AtomicBool::new(false), value: UnsafeCell::new(value) }
    }

    #[inline]
    pub fn lock(&self) -> Guard<'_, T> {
        let mut tries = 0;
        while self.held.swap(true, Ordering::Acquire) {
            back_off(&mut tries);
        }
        Guard(self)
    }

    /// For callers that may have interrupted the holder, such as `_exit` in a signal handler.
    pub fn lock_within(&self, patience: Duration) -> Option<Guard<'_, T>> {
        let (start, mut tries) = (Instant::now(), 0);
        while self.held.swap(true, Ordering::Acquire) {
            if start.elapsed() > patience {
                return None;
            }
            back_off(&mut tries);
        }
        Some(Guard(self))
    }

    /// # Safety
    /// This thread must have forgotten a guard of this lock.
    pub unsafe fn resume(&self) -> Guard<'_, T> {
        Guard(self)
    }
}

#[cold]
fn back_off(tries: &mut u32) {
    *tries = tries.saturating_add(1);
    match *tries {
        ..64 => std::hint::spin_loop(),
        64..96 => std::thread::yield_now(),
        _ => std::thread::sleep(Duration::from_micros(100)),
    }
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;
    fn deref(&self) -> &T {
        // SAFETY: this is the only guard.
        unsafe { &*self.0.value.get() }
    }
}

impl<T> DerefMut for Guard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: this is the only guard.
        unsafe { &mut *self.0.value.get() }
    }
}

impl<T> Drop for Guard<'_, T> {
    #[inline]
    fn drop(&mut self) {
        self.0.held.store(false, Ordering::Release);
    }
}
