//! Notes how apps end, and checks what nacelle's journal says about it.

use lab::api::*;
use lab::client::Pod;
use lab::request::app;
use lab::sh;
use lab::twin::Side;

/// Waits for an app to exit, and returns its exit code, its reason and its output.
fn ending(side: &Side, id: &str) -> String {
    let status = side.wait_for_exit(id);
    format!(
        "{} {} {:?}",
        status.exit_code,
        status.reason,
        side.log(id).stdout
    )
}

/// Waits until nacelle's journal has a line with this ID and all of these words. containerd's
/// journal is not checked, because it words the same facts differently.
pub fn assert_logged(side: &Side, id: &str, words: &[&str]) {
    if !side.is_nacelle() {
        return;
    }
    let matches =
        |line: &str| line.contains(&id[..12]) && words.iter().all(|word| line.contains(word));
    lab::eventually(&format!("the journal says {words:?}"), || {
        side.journal().lines().any(matches)
    });
}

/// Returns the field by which nacelle's journal names this process as a call's sender.
pub fn caller() -> String {
    let pid = std::process::id();
    let name = sh(&format!("cat /proc/{pid}/comm"));
    format!("by={name}[{pid}]")
}

/// Notes how apps end when they are stopped, with and without a grace period.
pub fn note_stops(side: &Side, web: &Pod) {
    let trapping = |action: &str| {
        format!("trap '{action}' TERM; trap 'exit 8' USR1; echo up; while :; do sleep 0.05; done")
    };
    let start_and_stop = |config: ContainerConfig, grace: i64| {
        let id = side.add(web, config);
        side.wait_for_output(&id, "up\n");
        side.stop(&id, grace);
        id
    };

    let id = start_and_stop(app("polite", &trapping("exit 7")), 30);
    side.expect("stopped politely", ending(side, &id), r#"7 Error "up\n""#);
    assert_logged(
        side,
        &id,
        &["Stop requested", &caller(), "grace_seconds=30", "signal=15"],
    );
    assert_logged(side, &id, &["Stopped", "exit_code=7", "reason=Error"]);

    let id = start_and_stop(app("stubborn", &trapping("echo no")), 1);
    side.expect(
        "killed after the grace",
        ending(side, &id),
        r#"137 Error "up\nno\n""#,
    );
    assert_logged(side, &id, &["Killing", "grace_seconds=1"]);

    let id = start_and_stop(app("graceless", &trapping("exit 7")), 0);
    side.note("killed without grace", ending(side, &id));

    let own_signal =
        app("own", &trapping("exit 7")).with(|app| app.stop_signal = Signal::Sigusr1.into());
    let id = start_and_stop(own_signal, 30);
    side.note("stopped by its own signal", ending(side, &id));
}

/// Notes how apps end when they exit by themselves, or run out of memory.
pub fn note_exits(side: &Side, web: &Pod) {
    let id = side.add(web, app("completed", "true"));
    side.note("completed", ending(side, &id));

    let id = side.add(web, app("mimic", "exit 137"));
    side.note("exit code 137", ending(side, &id));

    // containerd needs a moment to begin watching for OOM kills.
    let hog = "sleep 0.5; dd if=/dev/zero of=/dev/null bs=128M count=1";
    let id = side.add(
        web,
        app("hog", &format!("{hog}; sleep 0.5; exit 137")).limited_to_mib(32),
    );
    side.expect("out of memory", ending(side, &id), r#"137 OOMKilled """#);
    assert_logged(
        side,
        &id,
        &[
            "Stopped",
            "exit_code=137",
            "reason=OOMKilled",
            "memory_limit_of=\"app\"",
        ],
    );

    let id = side.add(
        web,
        app("survivor", &format!("{hog}; sleep 0.5")).limited_to_mib(32),
    );
    side.note("outlived an OOM kill of its child", ending(side, &id));
}
