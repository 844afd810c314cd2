//! The command line, as an admin uses it: from a shell, or on a terminal.

use std::process::Command;

use crate::node::nacelle;
use crate::shell::{sh, until};

fn with_nacelle_on_path() -> String {
    format!(
        "export PATH='{}':$PATH",
        nacelle().parent().unwrap().display()
    )
}

/// A script's exit code, standard output and standard error.
pub fn run(script: &str) -> (i32, String, String) {
    let script = format!("{}\n{script}", with_nacelle_on_path());
    let output = Command::new("bash")
        .args(["-eo", "pipefail", "-c", &script])
        .output()
        .unwrap();
    let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
    (
        output.status.code().unwrap(),
        text(&output.stdout),
        text(&output.stderr),
    )
}

/// The output of a script that succeeds, trimmed.
#[track_caller]
pub fn said(script: &str) -> String {
    let (code, stdout, stderr) = run(script);
    assert_eq!(code, 0, "{script}\n{stdout}{stderr}");
    stdout.trim().into()
}

/// The one complaint of a script that fails.
#[track_caller]
pub fn refusal(script: &str) -> String {
    let (code, stdout, stderr) = run(script);
    assert!(
        code == 1 && stdout.is_empty() && stderr.matches("nacelle: ").count() == 1,
        "{code}: {stdout}{stderr}"
    );
    stderr
}

#[track_caller]
pub fn json(arguments: &str) -> serde_json::Value {
    said(&format!("nacelle {arguments} -o json"))
        .parse()
        .unwrap()
}

/// A shell in tmux, 120 by 30. It ends with the node.
pub struct Terminal(());

const TMUX: &str = "tmux -S /run/tmux.sock -f /dev/null";

impl Terminal {
    pub fn open() -> Self {
        sh(&format!(
            "{}; {TMUX} new-session -d -x 120 -y 30 'bash --norc'",
            with_nacelle_on_path()
        ));
        let terminal = Self(());
        terminal.wait_for("#");
        terminal
    }

    /// By tmux's names for them.
    pub fn press(&self, keys: &str) {
        sh(&format!("{TMUX} send-keys {keys}"));
    }

    pub fn type_line(&self, line: &str) {
        self.press(&format!("'{line}' Enter"));
    }

    pub fn screen(&self) -> String {
        sh(&format!("{TMUX} capture-pane -p"))
    }

    #[track_caller]
    pub fn wait_for(&self, text: &str) {
        let screen = until(&format!("the screen has {text:?}"), || {
            let screen = self.screen();
            if screen.contains(text) {
                Ok(screen)
            } else {
                Err(screen)
            }
        });
        eprintln!("{screen}");
    }
}
