//! Uses nacelle's command line as an admin does, from a script or on a terminal.

use std::process::Command;

use crate::node::nacelle;
use crate::shell::{sh, until};

/// Returns a shell command that puts the nacelle under test on the `PATH`.
fn with_nacelle_on_path() -> String {
    format!(
        "export PATH='{}':$PATH",
        nacelle().parent().unwrap().display()
    )
}

/// Runs a script that may call `nacelle`. Returns its exit code, standard output and standard
/// error.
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

/// Runs a script that must succeed, and returns its trimmed standard output.
#[track_caller]
pub fn stdout_of(script: &str) -> String {
    let (code, stdout, stderr) = run(script);
    assert_eq!(code, 0, "{script}\n{stdout}{stderr}");
    stdout.trim().into()
}

/// Runs a script that must fail with exactly one error message from nacelle, and returns its
/// standard error.
#[track_caller]
pub fn error_of(script: &str) -> String {
    let (code, stdout, stderr) = run(script);
    assert!(
        code == 1 && stdout.is_empty() && stderr.matches("nacelle: ").count() == 1,
        "{code}: {stdout}{stderr}"
    );
    stderr
}

/// Runs nacelle with these arguments and `-o json`, and parses its output.
#[track_caller]
pub fn json(arguments: &str) -> serde_json::Value {
    stdout_of(&format!("nacelle {arguments} -o json"))
        .parse()
        .unwrap()
}

/// Returns what bash offers for the last of these arguments of `nacelle`.
pub fn complete(arguments: &str) -> String {
    stdout_of(&format!(
        "source <(nacelle completion bash)
         COMP_WORDS=(nacelle {arguments}); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1))
         _clap_complete_nacelle nacelle \"${{COMP_WORDS[-1]}}\" || true; echo ${{COMPREPLY[*]}}"
    ))
}

/// A shell in a tmux window of 120 columns and 30 rows. It runs until the node ends.
pub struct Terminal(());

const TMUX: &str = "tmux -S /run/tmux.sock -f /dev/null";

impl Terminal {
    /// Starts the shell, and waits for its prompt.
    pub fn open() -> Self {
        sh(&format!(
            "{}; {TMUX} new-session -d -x 120 -y 30 'bash --norc'",
            with_nacelle_on_path()
        ));
        let terminal = Self(());
        terminal.wait_for("#");
        terminal
    }

    /// Presses keys, which are given by tmux's names for them, such as `C-c`.
    pub fn press(&self, keys: &str) {
        sh(&format!("{TMUX} send-keys {keys}"));
    }

    /// Types a line, and presses Enter.
    pub fn type_line(&self, line: &str) {
        self.press(&format!("'{line}' Enter"));
    }

    /// Returns the text on the screen.
    pub fn screen(&self) -> String {
        sh(&format!("{TMUX} capture-pane -p"))
    }

    /// Waits until `text` is on the screen, and prints the screen into the test's output.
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
