//! What a process finds when it starts.

use lab::request::app;
use lab::twin::twin;

#[test]
fn an_app_runs_as_root_in_its_root_directory() {
    twin(|side| {
        let pod = side.quick_pod();
        side.expect("output", side.output_of(&pod, app("plain", "id -u; pwd")), "0\n/");
    });
}
