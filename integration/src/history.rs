//! What the holders of one name reported, and what must be true of it.

use serde::{Deserialize, Serialize};

/// One handler's time under a lock.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Eq, Serialize)]
pub struct Hold {
    /// When it began, in Unix microseconds.
    pub start: u64,
    /// When it ended.
    pub end: u64,
    /// Its fencing token.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fence: Option<i64>,
    /// Whether it held a read lock.
    #[serde(skip)]
    pub shared: bool,
    /// Whether its process was paused meanwhile, so that only its token can be judged.
    #[serde(skip)]
    pub paused: bool,
}

/// Every way in which the holds of one name break exclusion, or the order of tokens.
pub fn violations(holds: &[Hold]) -> Vec<String> {
    let mut found = Vec::new();
    let mut by_start: Vec<_> = holds.iter().filter(|hold| !hold.paused).collect();
    by_start.sort_by_key(|hold| (hold.start, hold.end));
    // Among the earlier holds, and among the exclusive ones: the last end, and the greatest token.
    let (mut any, mut exclusive) = ((0, None), (0, None));
    for hold in by_start {
        let (end, fence) = if hold.shared { exclusive } else { any };
        if hold.start < end {
            found.push(format!(
                "{hold:?} began while another held the lock until {end}"
            ));
        } else if hold.fence.is_some() && hold.fence <= fence {
            found.push(format!("{hold:?} came after the token {fence:?}"));
        }
        any = (any.0.max(hold.end), any.1.max(hold.fence));
        if !hold.shared {
            exclusive = (exclusive.0.max(hold.end), exclusive.1.max(hold.fence));
        }
    }
    // Storage that checks tokens can tell a paused holder from its successor only if they differ.
    let mut tokens: Vec<_> = holds.iter().filter_map(|hold| hold.fence).collect();
    tokens.sort_unstable();
    found.extend(
        tokens
            .windows(2)
            .filter(|pair| pair[0] == pair[1])
            .map(|pair| format!("two holders had the token {}", pair[0])),
    );
    found
}

/// The most holds that overlap at any time, apart from those whose process was paused.
pub fn most_at_once(holds: &[Hold]) -> usize {
    let judged = holds
        .iter()
        .filter(|hold| !hold.paused && hold.start < hold.end);
    let mut changes: Vec<_> = judged
        .flat_map(|hold| [(hold.start, 1), (hold.end, -1)])
        .collect();
    changes.sort_unstable();
    let (mut inside, mut most): (isize, isize) = (0, 0);
    for (_, change) in changes {
        inside += change;
        most = most.max(inside);
    }
    most as usize
}

/// Panics on the first violations.
#[track_caller]
pub fn assert_serial(holds: &[Hold]) {
    let found = violations(holds);
    assert!(
        found.is_empty(),
        "{} violations, such as {:#?}",
        found.len(),
        &found[..found.len().min(3)]
    );
}
