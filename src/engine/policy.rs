//! How each kind of request queues, asks the store and hands over.

use crate::config::LeaseChoice;
use crate::kind::Kind;
use crate::store::{Capabilities, LineUse};

/// What a lease is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Purpose {
    Lock,
    /// To do some work once. It ends by becoming a record.
    Claim,
    /// To join another service's hold with a pass.
    Guest,
    /// To keep out the other guests of a pass.
    Seat,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Policy {
    /// Such requests take turns in the queue, and only the one whose turn it is asks the store.
    /// If this is false, each request asks the store for itself.
    pub(super) takes_turns: bool,
    /// Its lease may go straight to the next waiter in the queue, and it may get one that way.
    pub(super) hands_over: bool,
    /// How it asks for a name that nobody else is thought to want.
    pub(super) first_try: LineUse,
    /// How it asks otherwise.
    pub(super) contended_try: LineUse,
    /// It may join the readers that are asking the store at that moment.
    pub(super) shares: bool,
    /// It becomes a read lease when only read guards are left.
    pub(super) downgrades: bool,
}

impl Policy {
    pub(super) fn of(
        purpose: Purpose,
        kind: Kind,
        lease: LeaseChoice,
        store: Capabilities,
    ) -> Self {
        let outside_the_line = Self {
            takes_turns: false,
            hands_over: false,
            first_try: LineUse::Skip,
            contended_try: LineUse::Skip,
            shares: false,
            downgrades: false,
        };
        let in_the_line = Self {
            first_try: LineUse::Join,
            contended_try: LineUse::Join,
            ..outside_the_line
        };
        match (purpose, kind) {
            (Purpose::Guest, _) => outside_the_line,
            (Purpose::Seat, _) => in_the_line,
            (Purpose::Claim, _) => Self {
                takes_turns: true,
                ..outside_the_line
            },
            (Purpose::Lock, Kind::Plain) => Self {
                takes_turns: true,
                hands_over: lease == LeaseChoice::Usual,
                contended_try: match store {
                    Capabilities::Full => LineUse::Join,
                    Capabilities::Quorum { .. } => LineUse::Skip,
                },
                ..outside_the_line
            },
            (Purpose::Lock, Kind::Fair | Kind::Permits(_)) => in_the_line,
            (Purpose::Lock, Kind::Read) => Self {
                shares: lease == LeaseChoice::Usual,
                ..in_the_line
            },
            (Purpose::Lock, Kind::Write) => Self {
                downgrades: true,
                ..in_the_line
            },
        }
    }
}
