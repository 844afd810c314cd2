//! Which AppArmor profile an app gets. The default one is loaded each time the daemon starts, so that an upgrade
//! replaces it.

use std::fs;
use std::io::Write;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;
use protocol::bail_with_code;

use crate::request::{Profile, Security};

const DEFAULT: &str = "nacelle-default";
const DEFAULT_TEXT: &str = include_str!("../../dist/nacelle-default.apparmor");
const PARSER: &str = "/sbin/apparmor_parser";
const LOADED: &str = "/sys/kernel/security/apparmor/profiles";

pub struct AppArmor {
    is_usable: bool,
    /// Whether this daemon has loaded the default profile. Held while it is being loaded.
    has_loaded_default: Mutex<bool>,
}

impl AppArmor {
    pub fn probe() -> Self {
        let is_enabled = fs::read("/sys/module/apparmor/parameters/enabled")
            .is_ok_and(|flag| flag.starts_with(b"Y"));
        let is_usable = is_enabled && Path::new(PARSER).exists() && fs::File::open(LOADED).is_ok();
        if is_enabled && !is_usable {
            tracing::warn!(
                "the kernel has AppArmor, but apps cannot: that needs {PARSER}, and access to {LOADED}"
            );
        }
        // After a failure, each app that needs the profile tries again.
        let has_loaded_default = is_usable
            && load_default()
                .inspect_err(|error| tracing::warn!("{error:#}"))
                .is_ok();
        Self {
            is_usable,
            has_loaded_default: Mutex::new(has_loaded_default),
        }
    }

    pub fn profile_for(&self, security: &Security) -> Result<Option<String>> {
        let name = match &security.apparmor {
            Some(Profile::Unconfined) => return Ok(None),
            None if security.privileged || !self.is_usable => return Ok(None),
            Some(Profile::Default) if security.privileged => return Ok(None),
            Some(_) if !self.is_usable => {
                bail_with_code!(
                    FailedPrecondition,
                    "it asks for an AppArmor profile, and this node has no AppArmor"
                )
            }
            None | Some(Profile::Default) => DEFAULT,
            Some(Profile::Local(name)) => name,
        };
        // Looked up each time: restarting the AppArmor service can unload profiles that it does not know.
        let mut has_loaded_default = self.has_loaded_default.lock();
        let loaded = fs::read_to_string(LOADED).with_context(|| format!("read {LOADED}"))?;
        let is_loaded = loaded.lines().any(|line| {
            line.rsplit_once(" (")
                .is_some_and(|(listed, _)| listed == name)
        });
        if name == DEFAULT && !(is_loaded && *has_loaded_default) {
            load_default()?;
            *has_loaded_default = true;
        } else if !is_loaded {
            bail_with_code!(
                InvalidArgument,
                "the AppArmor profile {name:?} is not loaded"
            );
        }
        Ok(Some(name.into()))
    }
}

fn load_default() -> Result<()> {
    run_parser().with_context(|| format!("load the AppArmor profile {DEFAULT}"))
}

fn run_parser() -> Result<()> {
    // Without it, a parser of version 3 or later may enforce classes of rules that the profile does not know.
    let abi = if Path::new("/etc/apparmor.d/abi/3.0").exists() {
        "abi <abi/3.0>,\n"
    } else {
        ""
    };
    let mut parser = Command::new(PARSER);
    parser
        .args(["--replace", "--skip-cache"])
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .stderr(Stdio::piped());
    let mut parser = parser.spawn().with_context(|| format!("run {PARSER}"))?;
    let written = parser
        .stdin
        .take()
        .map(|mut stdin| write!(stdin, "{abi}{DEFAULT_TEXT}"));
    let output = parser.wait_with_output()?;
    ensure!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr).trim()
    );
    Ok(written.unwrap_or(Ok(()))?)
}
