//! Calls that race with each other, or with the daemon's death, leave whole pods or nothing.

use std::collections::BTreeSet;
use std::thread;

use lab::request::{idle, pod};
use lab::shell::until;
use lab::{Init, eventually, in_node};

#[test]
fn identical_requests_at_once_make_one_pod_and_one_app() {
    in_node(Init::Systemd, |node| {
        let start = || {
            let web = node.run_pod(pod("web"));
            node.try_create(&web, idle("app")).unwrap()
        };
        let ids: BTreeSet<_> = thread::scope(|scope| {
            let callers: Vec<_> = (0..8).map(|_| scope.spawn(start)).collect();
            callers.into_iter().map(|it| it.join().unwrap()).collect()
        });
        assert_eq!((ids.len(), node.pods().len(), node.apps().len()), (1, 1, 1));
    });
}

#[test]
fn a_removal_wins_over_every_call_that_races_with_it() {
    in_node(Init::Systemd, |node| {
        for _ in 0..10 {
            let web = node.run_pod(pod("web"));
            let running = node.add(&web, idle("running"));
            let created = node.try_create(&web, idle("created")).unwrap();
            // The first three may lose the race. Stops and removals must succeed in any order.
            thread::scope(|scope| {
                scope.spawn(|| node.try_add(&web, idle("late")));
                scope.spawn(|| node.try_start(&created));
                scope.spawn(|| node.try_exec(&running, &["true"], 0));
                scope.spawn(|| node.stop(&running, 0));
                scope.spawn(|| node.remove(&running));
                scope.spawn(|| node.try_stop_pod(&web.id).unwrap());
                scope.spawn(|| node.remove_pod(&web.id));
                scope.spawn(|| node.remove_pod(&web.id));
            });
            assert_eq!((node.pods(), node.apps()), (vec![], vec![]));
        }
    });
}

#[test]
fn sigkill_of_the_daemon_in_a_burst_of_starts_loses_no_confirmed_pod() {
    in_node(Init::Systemd, |node| {
        let callers: Vec<_> = (0..24)
            .map(|number| {
                let cri = (*node).clone();
                thread::spawn(move || cri.try_run_pod(pod(&format!("pod{number}"))))
            })
            .collect();
        eventually("some pods have started", || node.pods().len() >= 4);
        node.restart_daemon(&[]);

        for (number, caller) in callers.into_iter().enumerate() {
            let first = caller.join().unwrap();
            let config = pod(&format!("pod{number}"));
            let retried = until("a retry succeeds", || node.try_run_pod(config.clone()));
            assert!(node.is_ready(&retried));
            if let Ok(first) = first {
                assert_eq!(first.id, retried.id);
            }
        }
        assert_eq!(node.pods().len(), 24);
    });
}
