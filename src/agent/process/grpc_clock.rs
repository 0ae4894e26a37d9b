//! Moves gRPC's timed waits from the wall clock to the monotonic one.
//!
//! gRPC 1.56 keeps its deadlines on the monotonic clock, but sleeps until the next one in abseil's
//! `CondVar::WaitWithTimeout`. That adds the timeout to the wall clock, and `Waiter::Wait` gives the sum to a futex on
//! `CLOCK_REALTIME`. A step back of an hour so stops every timer for an hour. `build.rs` has the linker send the calls
//! of those two functions here. gRPC starts no timed wait in any other way.
//!
//! The symbols hold abseil's version, so another abseil, whose types may differ, fails to link.

use std::ffi::c_void;
use std::num::NonZeroU32;
use std::sync::atomic::{AtomicU32, Ordering};

use rustix::io::Errno;
use rustix::thread::futex;
use rustix::time::{ClockId, Timespec, clock_gettime};

const NANOS_PER_SECOND: i64 = 1_000_000_000;
const TICKS_PER_NANO: i64 = 4;
const TICKS_PER_SECOND: i64 = TICKS_PER_NANO * NANOS_PER_SECOND;

/// `absl::Duration`, and `absl::Time`, which is one of those since the clock's zero.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Span {
    seconds: i64,
    /// `u32::MAX` marks an infinite span.
    ticks: u32,
}

impl Span {
    const FOREVER: Self = Self { seconds: i64::MAX, ticks: u32::MAX };

    fn after(self, now: Timespec) -> Self {
        if self.ticks == u32::MAX {
            return self;
        }
        let ticks = i64::from(self.ticks) + now.tv_nsec * TICKS_PER_NANO;
        match self.seconds.checked_add(now.tv_sec + ticks / TICKS_PER_SECOND) {
            Some(seconds) => Self { seconds, ticks: (ticks % TICKS_PER_SECOND) as u32 },
            None => Self::FOREVER,
        }
    }
}

/// abseil's `KernelTimeout`: nanoseconds since the clock's zero, or 0 for none.
#[repr(C)]
struct Deadline {
    nanos: i64,
}

unsafe extern "C" {
    #[link_name = "_ZN4absl12lts_202301257CondVar16WaitWithDeadlineEPNS0_5MutexENS0_4TimeE"]
    fn wait_with_deadline(condition: *mut c_void, mutex: *mut c_void, deadline: Span) -> bool;
}

/// `CondVar::WaitWithTimeout`. Tells whether the time ran out.
// SAFETY: the name is the linker's own for a wrapper, and the signature is that of the function it stands for.
#[unsafe(export_name = "__wrap__ZN4absl12lts_202301257CondVar15WaitWithTimeoutEPNS0_5MutexENS0_8DurationE")]
unsafe extern "C" fn wait_with_timeout(condition: *mut c_void, mutex: *mut c_void, timeout: Span) -> bool {
    // SAFETY: both functions ask the same of the pointers, which are passed on as they came.
    unsafe { wait_with_deadline(condition, mutex, timeout.after(clock_gettime(ClockId::Monotonic))) }
}

/// `Waiter::Wait`. Tells whether it took a wake-up before the deadline.
// SAFETY: as above. On Linux a `Waiter` is nothing but its count of wake-ups, which is a futex.
#[unsafe(export_name = "__wrap__ZN4absl12lts_2023012524synchronization_internal6Waiter4WaitENS1_13KernelTimeoutE")]
extern "C" fn await_wakeup(wakeups: &AtomicU32, Deadline { nanos }: Deadline) -> bool {
    let deadline = Timespec { tv_sec: nanos / NANOS_PER_SECOND, tv_nsec: nanos % NANOS_PER_SECOND };
    let deadline = (nanos != 0).then_some(&deadline);
    while wakeups.fetch_update(Ordering::Acquire, Ordering::Relaxed, |count| count.checked_sub(1)).is_err() {
        // Without `CLOCK_REALTIME` among the flags, the deadline is on the monotonic clock.
        if futex::wait_bitset(wakeups, futex::Flags::PRIVATE, 0, deadline, NonZeroU32::MAX) == Err(Errno::TIMEDOUT) {
            return false;
        }
    }
    true
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_timeout_becomes_a_deadline_and_an_endless_one_stays_endless() {
        let now = Timespec { tv_sec: 10, tv_nsec: 750_000_000 };
        let half = (TICKS_PER_SECOND / 2) as u32;
        assert_eq!(Span { seconds: 1, ticks: half }.after(now), Span { seconds: 12, ticks: half / 2 });
        assert_eq!(Span { seconds: -1, ticks: 0 }.after(now).seconds, 9);
        assert_eq!(Span { seconds: i64::MAX - 1, ticks: 0 }.after(now), Span::FOREVER);
        assert_eq!(Span::FOREVER.after(now), Span::FOREVER);
    }

    #[test]
    fn each_wakeup_is_taken_once() {
        let wakeups = AtomicU32::new(2);
        assert_eq!([0, 1, 1].map(|nanos| await_wakeup(&wakeups, Deadline { nanos })), [true, true, false]);
    }
}
