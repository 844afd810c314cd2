//! Probes and lifecycle hooks.

use lab::node::assert_refused;
use lab::request::idle;
use lab::{Code, Init, in_node};

#[test]
fn output_and_exit_code_come_back() {
    in_node(Init::Systemd, |node| {
        let id = node.add(&node.quick_pod(), idle("app"));
        let response = node
            .try_exec(&id, &["sh", "-c", "printf 'a\\377'; echo b >&2; exit 3"], 0)
            .unwrap();
        assert_eq!(
            (
                &response.stdout[..],
                &response.stderr[..],
                response.exit_code
            ),
            (&b"a\xff"[..], &b"b\n"[..], 3)
        );
        assert_eq!(
            node.try_exec(&id, &["sh", "-c", "kill -USR1 $$"], 0)
                .unwrap()
                .exit_code,
            138
        );
        assert_refused(
            node.try_exec(&id, &["absent"], 0),
            Code::InvalidArgument,
            &["exec in app app", "\"absent\"", "not found"],
        );

        let flood = node
            .try_exec(&id, &["sh", "-c", "head -c 40000000 /dev/zero; exit 4"], 0)
            .unwrap();
        assert_eq!((flood.stdout.len() >> 20, flood.exit_code), (15, 4));
        node.stop(&id, 0);
        assert_refused(
            node.try_exec(&id, &["true"], 0),
            Code::FailedPrecondition,
            &["not running"],
        );
    });
}

#[test]
fn a_timeout_kills_every_descendant_and_leaves_no_zombie() {
    in_node(Init::Systemd, |node| {
        let id = node.add(&node.quick_pod(), idle("app"));
        let script = "(setsid sleep 1000 &); sleep 1000 | sleep 1000";
        std::thread::scope(|scope| {
            for _ in 0..20 {
                scope.spawn(|| {
                    assert_refused(
                        node.try_exec(&id, &["sh", "-c", script], 1),
                        Code::DeadlineExceeded,
                        &["timed out"],
                    )
                });
            }
        });
        // The app, this command's reaper, and this command.
        lab::eventually("they are gone", || {
            node.exec(&id, "set -- /proc/[0-9]*; echo $#") == "3"
        });
    });
}

#[test]
fn a_child_in_the_background_neither_holds_the_call_nor_dies() {
    in_node(Init::Systemd, |node| {
        let id = node.add(&node.quick_pod(), idle("app"));
        node.exec(
            &id,
            "(until [ -e /go ]; do sleep 0.05; done; echo unheard && touch /alive; sleep 1000) & echo started",
        );
        node.exec(&id, "touch /go; until [ -e /alive ]; do sleep 0.05; done");
    });
}
