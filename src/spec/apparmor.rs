//! Which AppArmor profile an app gets. The default one is loaded when the first app needs it.

use std::fs;
use std::io::Write;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;
use stage1::refuse;

use super::{Profile, Security};

const DEFAULT: &str = "nacelle-default";
const DEFAULT_TEXT: &str = include_str!("../../dist/nacelle-default.apparmor");
const PARSER: &str = "/sbin/apparmor_parser";
const LOADED: &str = "/sys/kernel/security/apparmor/profiles";

pub struct AppArmor {
    is_usable: bool,
    /// Held while the default profile is being loaded.
    loading: Mutex<()>,
}

impl AppArmor {
    pub fn probe() -> Self {
        let is_enabled = fs::read("/sys/module/apparmor/parameters/enabled").is_ok_and(|flag| flag.starts_with(b"Y"));
        let is_usable = is_enabled && Path::new(PARSER).exists() && fs::File::open(LOADED).is_ok();
        if is_enabled && !is_usable {
            tracing::warn!("the kernel has AppArmor, but apps cannot: that needs {PARSER}, and access to {LOADED}");
        }
        Self { is_usable, loading: Mutex::default() }
    }

    pub fn profile_for(&self, security: &Security) -> Result<Option<String>> {
        let name = match &security.apparmor {
            Some(Profile::Unconfined) => return Ok(None),
            None if security.privileged || !self.is_usable => return Ok(None),
            Some(Profile::Default) if security.privileged => return Ok(None),
            Some(_) if !self.is_usable => {
                refuse!(FailedPrecondition, "it asks for an AppArmor profile, and this node has no AppArmor")
            }
            None | Some(Profile::Default) => DEFAULT,
            Some(Profile::Local(name)) => name,
        };
        // Looked up each time: restarting the AppArmor service can unload profiles that it does not know.
        let _loading = self.loading.lock();
        let loaded = fs::read_to_string(LOADED).with_context(|| format!("read {LOADED}"))?;
        match loaded.lines().any(|line| line.rsplit_once(" (").is_some_and(|(listed, _)| listed == name)) {
            true => {}
            false if name == DEFAULT => {
                load_default().with_context(|| format!("load the AppArmor profile {DEFAULT}"))?
            }
            false => refuse!(InvalidArgument, "the AppArmor profile {name:?} is not loaded"),
        }
        Ok(Some(name.into()))
    }
}

fn load_default() -> Result<()> {
    // Without it, a parser of version 3 or later may enforce classes of rules that the profile does not know.
    let abi = if Path::new("/etc/apparmor.d/abi/3.0").exists() { "abi <abi/3.0>,\n" } else { "" };
    let mut parser = Command::new(PARSER);
    parser.args(["--replace", "--skip-cache"]).stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::piped());
    let mut parser = parser.spawn().with_context(|| format!("run {PARSER}"))?;
    let written = parser.stdin.take().map(|mut stdin| write!(stdin, "{abi}{DEFAULT_TEXT}"));
    let output = parser.wait_with_output()?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(written.unwrap_or(Ok(()))?)
}
