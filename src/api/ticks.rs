//! Which tick of a periodic job comes next. Times are in milliseconds since the Unix epoch.

/// How far a job has come. It is stored as one number that only grows, so a write that is repeated or
/// late does no harm. Zero stands for a job of which nothing is known.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Mark(pub(super) u64);

impl Mark {
    pub(super) fn started(tick: u64) -> Self {
        Self(2 * tick)
    }

    pub(super) fn finished(tick: u64) -> Self {
        Self(2 * tick + 1)
    }

    fn tick(self) -> u64 {
        self.0 / 2
    }

    pub(super) fn is_unfinished(self) -> bool {
        self == Self::started(self.tick())
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Timetable {
    pub(super) period: u64,
    pub(super) offset: u64,
}

impl Timetable {
    /// The last tick that is due at `time`.
    pub(super) fn last_by(self, time: u64) -> u64 {
        let offset = self.offset % self.period;
        time.saturating_sub((time + self.period - offset) % self.period)
    }

    /// The tick to run next: one whose runner died, or else the one after the last.
    pub(super) fn next_after(self, mark: Mark) -> u64 {
        if mark.is_unfinished() {
            mark.tick()
        } else {
            self.last_by(mark.tick()) + self.period
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ticks_follow_the_offset_even_after_the_period_has_changed() {
        let timetable = Timetable {
            period: 100,
            offset: 230,
        };
        assert_eq!(
            [1029, 1030, 1129].map(|time| timetable.last_by(time)),
            [930, 1030, 1030]
        );
        assert_eq!(timetable.next_after(Mark::finished(1030)), 1130);
        assert_eq!(timetable.next_after(Mark::finished(1000)), 1030);
        assert_eq!(timetable.next_after(Mark::started(1000)), 1000);
    }
}
