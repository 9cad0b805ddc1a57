//! The authorities and the write gate together, on groups of one, two, three and five nodes.
//!
//! A *view* is what one process hears, with a letter for each listed node.

use std::collections::BTreeMap;
use std::time::Duration;

use deadpool_redis::redis::InfoDict;
use tokio::time::Instant;

use super::authority::{Authority, Heard, Verdict};
use super::write_gate::*;
use super::{cluster, replicated, sentinel};
use crate::store::redis::endpoint::Endpoint;
use crate::store::redis::protocol::info::ServerInfo;

fn node(index: usize) -> Endpoint {
    Endpoint::new("node", index as u16 + 1)
}

/// Each letter but `-`, which is a node that cannot be reached, is an answer.
fn hear<R>(view: &str, now: Instant, report: impl Fn(usize, char) -> R) -> Vec<Heard<R>> {
    let answers = view
        .chars()
        .enumerate()
        .filter(|(_, letter)| *letter != '-');
    let heard = |(index, letter)| Heard {
        from: node(index),
        asked: now,
        is_reachable: true,
        report: report(index, letter),
    };
    answers.map(heard).collect()
}

fn judge<A: Authority>(
    authority: &mut A,
    heard: &[Heard<A::Report>],
    listed: usize,
    now: Instant,
) -> Verdict {
    authority.judge(&Vec::from_iter(heard), listed, now)
}

/// The node on which a process that has just started may grant once any pause is over, if none of
/// that node's replicas acknowledges.
fn grants_on(verdict: Verdict, now: Instant) -> Option<usize> {
    let Verdict::Masters { masters, .. } = verdict else {
        return None;
    };
    let master = &masters[0];
    let facts = Facts {
        replicas: master.support.replicas,
        acknowledging: 0,
        prompt: 0,
        proven: master.support.vote.map(|vote| vote.asked),
        proves_on_demand: false,
        start: match master.support.vote {
            Some(_) => Start::Clean,
            None => Start::Unproven {
                was_promoted: false,
            },
        },
    };
    decide(&facts, now)
        .grants
        .ok()
        .map(|()| usize::from(master.endpoint.port) - 1)
}

/// `M` is the old master, and `r` and `d` its replicas with the link up and down. `P` was promoted in
/// its place, and `p` follows that one. `S` was promoted too, but has had a replica since. `l` is
/// loading a copy, and `R` is a master that has restarted from its own snapshot.
fn group_member(index: usize, letter: char) -> replicated::Report {
    let promoted = "role:master\nmaster_replid:new\nmaster_replid2:old\nsecond_repl_offset:9";
    let fields = match letter {
        'M' => "role:master\nmaster_replid:old\nsecond_repl_offset:-1\nsync_full:1".to_owned(),
        'r' => "role:slave\nmaster_replid:old\nmaster_link_status:up".to_owned(),
        'd' => "role:slave\nmaster_replid:old\nmaster_link_status:down".to_owned(),
        'p' => "role:slave\nmaster_replid:new\nmaster_link_status:up".to_owned(),
        'l' => "role:slave\nmaster_replid:none\nmaster_link_status:down\nsync_full:1".to_owned(),
        'P' => promoted.to_owned(),
        'S' => format!("{promoted}\nsync_full:1"),
        'R' => format!("{promoted}\ntotal_net_repl_input_bytes:0"),
        _ => panic!("{letter}"),
    };
    let info = ServerInfo::from(&InfoDict::new(&format!("run_id:{index}\n{fields}")));
    replicated::Report {
        info,
        noted_attachments: None,
    }
}

fn in_group(view: &str) -> Option<usize> {
    let now = Instant::now();
    let heard = hear(view, now, group_member);
    grants_on(
        judge(
            &mut replicated::Replicated::default(),
            &heard,
            view.len(),
            now,
        ),
        now,
    )
}

/// `o` names the old master, which is node 0, and `n` the new one, which is node 1.
fn under_sentinels(view: &str) -> Option<usize> {
    let now = Instant::now();
    let heard = hear(view, now, |_, letter| sentinel::Report {
        master: node(usize::from(letter == 'n')),
        epoch: u64::from(letter == 'n'),
        replicas: 1,
    });
    let mut sentinels = sentinel::Sentinels {
        service: String::new(),
    };
    grants_on(judge(&mut sentinels, &heard, view.len(), now), now)
}

/// Every node is a master, and the question is about the first. `y` is in touch with it, and `n` not.
fn in_cluster(view: &str) -> Option<usize> {
    let now = Instant::now();
    let shard = |index: usize| {
        let range = index as u16..=index as u16;
        let shard = cluster::Shard {
            master: node(index),
            slots: vec![range],
            replicas: Vec::new(),
            known_replicas: 1,
        };
        (index.to_string(), shard)
    };
    let heard = hear(view, now, |index, letter| cluster::Report {
        shards: BTreeMap::from_iter((0..view.len()).map(shard)),
        id: index.to_string(),
        live_masters: (usize::from(letter == 'n')..view.len())
            .map(|id| id.to_string())
            .collect(),
        newest_epoch: 1,
    });
    grants_on(judge(&mut cluster::Cluster, &heard, 1, now), now)
}

#[test]
fn a_replicated_group_grants_where_it_has_proof() {
    for (view, expected) in [
        ("M", Some(0)),
        ("r", None),
        ("Mr", Some(0)),
        ("Ml", Some(0)),
        ("Md", Some(0)),
        ("M-", None),
        ("MP", None),
        ("-P", Some(1)),
        ("-S", None),
        ("-R", None),
        ("pS", Some(1)),
        ("Mrr", Some(0)),
        ("Mr-", Some(0)),
        ("MrP", Some(0)),
        ("Mll", Some(0)),
        ("Md-", None),
        ("M--", None),
        ("--P", None),
        ("-rP", None),
        ("-dP", Some(2)),
        ("MpP", Some(2)),
        ("Mrr--", Some(0)),
        ("Mr---", None),
        ("---pP", None),
        ("--dpP", Some(4)),
        ("MrppP", Some(4)),
    ] {
        assert_eq!(in_group(view), expected, "{view}");
    }
}

#[test]
fn sentinels_grant_on_the_master_that_a_majority_names() {
    for (view, expected) in [
        ("o", Some(0)),
        ("-", None),
        ("oo", Some(0)),
        ("o-", None),
        ("on", None),
        ("oo-", Some(0)),
        ("o--", None),
        ("oon", None),
        ("onn", Some(1)),
        ("ooo--", Some(0)),
        ("oo---", None),
        ("oonnn", Some(1)),
        ("--nn-", None),
    ] {
        assert_eq!(under_sentinels(view), expected, "{view}");
    }
}

#[test]
fn a_cluster_grants_on_a_master_that_a_majority_is_in_touch_with() {
    for (view, expected) in [
        ("y", Some(0)),
        ("yy", Some(0)),
        ("y-", None),
        ("yy-", Some(0)),
        ("-yy", Some(0)),
        ("y--", None),
        ("ynn", None),
        ("yyy--", Some(0)),
        ("yy-nn", None),
    ] {
        assert_eq!(in_cluster(view), expected, "{view}");
    }
}

/// Two processes may each reach any subset of the nodes, so this covers one-sided partitions too.
#[test]
fn no_two_views_of_one_state_grant_on_two_masters() {
    fn assert_one_master(state: &str, grants: fn(&str) -> Option<usize>) {
        let view = |reached: u32| {
            let letter = |(index, letter)| {
                if reached >> index & 1 == 1 {
                    letter
                } else {
                    '-'
                }
            };
            String::from_iter(state.chars().enumerate().map(letter))
        };
        let mut masters =
            Vec::from_iter((0..1 << state.len()).filter_map(|reached| grants(&view(reached))));
        masters.dedup();
        assert!(masters.len() <= 1, "{state}: {masters:?}");
    }
    fn states(letters: &str, length: usize) -> Vec<String> {
        let longer = |states: Vec<String>, _| {
            let extend = |state: String| {
                letters
                    .chars()
                    .map(move |letter| format!("{state}{letter}"))
            };
            states.into_iter().flat_map(extend).collect()
        };
        (0..length).fold(vec![String::new()], longer)
    }
    for size in [1, 2, 3, 5] {
        for state in states("on", size) {
            assert_one_master(&state, under_sentinels);
        }
    }
    for size in [2, 3, 5] {
        for replicas in states("rdpl", size - 2) {
            assert_one_master(&format!("MP{replicas}"), in_group);
        }
    }
}

#[test]
fn a_master_that_regains_its_group_pauses_for_a_rivals_holders() {
    let (mut group, now) = (replicated::Replicated::default(), Instant::now());
    let mut pause_after =
        |view: &str| match judge(&mut group, &hear(view, now, group_member), 3, now) {
            Verdict::Masters { masters, .. } => {
                masters[0].support.vote.map(|vote| vote.pause_until)
            }
            _ => None,
        };
    assert_eq!(pause_after("Mrr"), Some(None));
    assert_eq!(pause_after("Mr-"), Some(None));
    assert_eq!(pause_after("Md-"), None);
    assert_eq!(pause_after("Mr-"), Some(Some(now + PROMOTION_PAUSE)));
}

#[test]
fn a_master_that_is_promoted_again_is_known_from_before_or_by_its_note() {
    let now = Instant::now();
    let mut witnessed = replicated::Replicated::default();
    judge(&mut witnessed, &hear("Ml", now, group_member), 2, now);
    let mut heard = hear("-S", now, group_member);
    assert_eq!(
        grants_on(judge(&mut witnessed, &heard, 2, now), now),
        Some(1)
    );
    for (noted, expected) in [(Some(1), Some(1)), (Some(0), None), (None, None)] {
        heard[0].report.noted_attachments = noted;
        let verdict = judge(&mut replicated::Replicated::default(), &heard, 2, now);
        assert_eq!(grants_on(verdict, now), expected, "{noted:?}");
    }
}

#[test]
fn an_unlisted_replica_does_not_stand_in_for_a_listed_one() {
    let now = Instant::now();
    for (view, expected) in [("Mr", 1), ("M-", 2)] {
        let mut heard = hear(view, now, group_member);
        heard[0].report.info.replicas = 1;
        let Verdict::Masters { masters, .. } =
            judge(&mut replicated::Replicated::default(), &heard, 2, now)
        else {
            panic!("{view}")
        };
        assert_eq!(masters[0].support.replicas, expected, "{view}");
    }
}

#[test]
fn a_witness_that_is_gone_does_not_outrank_a_rebuilt_deployment() {
    let now = Instant::now() + PROOF_LIFE;
    let mut heard = hear("noo", now, |_, letter| sentinel::Report {
        master: node(usize::from(letter == 'n')),
        epoch: u64::from(letter == 'n'),
        replicas: 1,
    });
    heard[0].asked = now - PROOF_LIFE;
    let mut sentinels = sentinel::Sentinels {
        service: String::new(),
    };
    assert_eq!(
        grants_on(judge(&mut sentinels, &heard, 3, now), now),
        Some(0)
    );
}

#[test]
fn the_gate_follows_replicas_proof_and_pauses() {
    let now = Instant::now() + Duration::from_mins(1);
    let (fresh, lapsed) = (Some(now - PROOF_LIFE / 2), Some(now - PROOF_LIFE));
    let (later, clean) = (now + Duration::from_millis(1), Start::Clean);
    let unproven = Start::Unproven {
        was_promoted: false,
    };
    // The replicas that there are, that acknowledge, and that do so promptly.
    for ([replicas, acknowledging, prompt], proven, start, grants, wait_for) in [
        ([0, 0, 0], lapsed, clean, Ok(()), 0),
        ([0, 0, 0], None, unproven, Err(Refusal::Unproven), 0),
        (
            [0, 0, 0],
            fresh,
            Start::Restarted(later),
            Err(Refusal::RestartPause),
            0,
        ),
        ([0, 0, 0], fresh, Start::Restarted(now), Ok(()), 0),
        ([1, 1, 1], lapsed, clean, Ok(()), 1),
        ([1, 1, 1], None, unproven, Err(Refusal::Unproven), 1),
        ([1, 0, 0], fresh, clean, Ok(()), 0),
        ([1, 0, 0], lapsed, clean, Err(Refusal::Unproven), 0),
        (
            [1, 1, 1],
            fresh,
            Start::Promoted(later),
            Err(Refusal::PromotionPause),
            1,
        ),
        ([1, 0, 0], fresh, Start::Promoted(now), Ok(()), 0),
        ([2, 2, 2], fresh, clean, Ok(()), 2),
        ([2, 2, 1], fresh, clean, Ok(()), 1),
        ([2, 2, 1], lapsed, clean, Ok(()), 2),
        ([2, 1, 1], fresh, clean, Ok(()), 1),
        ([2, 1, 1], lapsed, clean, Err(Refusal::Unproven), 1),
        ([4, 3, 3], fresh, clean, Ok(()), 3),
        ([4, 3, 3], lapsed, clean, Err(Refusal::Unproven), 3),
    ] {
        let facts = Facts {
            replicas,
            acknowledging,
            prompt,
            proven,
            proves_on_demand: false,
            start,
        };
        let gate = decide(&facts, now);
        assert_eq!(
            (gate.grants, gate.wait_for, gate.full_time_at),
            (grants, wait_for, replicas),
            "{facts:?}"
        );
        let restores = gate.missing_lease == MissingLease::Restored;
        assert_eq!(
            restores,
            grants == Err(Refusal::PromotionPause),
            "{facts:?}"
        );
    }
}
