//! The daemon's own metrics page, which anyone may connect to.

use lab::load::metrics::{ADDRESS, connect, idle_connections, open_connections, scrape};
use lab::{Init, in_node};

#[test]
fn idle_connections_delay_nobody_and_their_number_is_bounded() {
    in_node(Init::Systemd, |node| {
        node.restart_daemon(&["--metrics-address", ADDRESS]);

        // The earlier connections can still be used, so the scrape did not wait for their end.
        let idle = idle_connections(6);
        scrape(connect());
        idle.into_iter().for_each(scrape);

        let _idle = idle_connections(200);
        scrape(connect());
        let held = open_connections();
        assert!(held <= 64, "{held}");
    });
}
