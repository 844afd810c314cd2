//! Opens host ports for a daemon that runs without root.
//!
//! slirp4netns listens on the real host, and passes each connection to the same port in the
//! namespace of the pods' bridge. The portmap plugin takes over from there. slirp4netns keeps
//! forwarding while the daemon is down.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;
use protocol::bail_with_code;
use protocol::error::{Code, ContextWithCode};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::request::Port;

/// One forwarded port, as slirp4netns's API describes it.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
struct Forward {
    proto: String,
    host_addr: String,
    host_port: u16,
}

/// A client of slirp4netns, which knows all the ports that should be open.
pub struct Slirp {
    socket: PathBuf,
    /// The ports of each pod, by its ID. Every change brings slirp4netns into line with this whole
    /// map, which also mends whatever a crash has left.
    wanted: Mutex<BTreeMap<String, BTreeSet<Forward>>>,
    /// Whether `wanted` may lack some pods, whose ports must stay open.
    keeps_unknown: AtomicBool,
}

impl Slirp {
    /// Returns a client for the API socket at this path, without connecting.
    pub fn new(socket: PathBuf) -> Self {
        Self {
            socket,
            wanted: Mutex::default(),
            keeps_unknown: AtomicBool::new(false),
        }
    }

    /// Sets whether to leave open the ports that no known pod has asked for.
    pub fn keep_unknown(&self, keep: bool) {
        self.keeps_unknown.store(keep, Ordering::Relaxed);
    }

    /// Gives each of these pods exactly these ports.
    pub fn set<'a>(&self, pods: impl IntoIterator<Item = (&'a str, &'a [Port])>) -> Result<()> {
        let mut wanted = self.wanted.lock();
        let mut asked = BTreeSet::new();
        let mut released = BTreeSet::new();
        for (pod_id, ports) in pods {
            released.extend(wanted.remove(pod_id).unwrap_or_default());
            let forwards: BTreeSet<_> = ports.iter().map(Forward::of).collect();
            for other in wanted.values().flatten() {
                if forwards.iter().any(|ours| ours.clashes_with(other)) {
                    bail_with_code!(
                        AlreadyExists,
                        "another pod has the host port {}",
                        other.host_port
                    );
                }
            }

            asked.extend(forwards.clone());
            if !forwards.is_empty() {
                wanted.insert(pod_id.to_owned(), forwards);
            }
        }
        self.reconcile(wanted.values().flatten().collect(), &asked, &released)
    }

    /// Makes slirp4netns forward exactly the `wanted` ports. Failing to open a port is an error
    /// only if the caller has just `asked` for that port. While unknown ports are kept, only those
    /// that a pod has just `released` are closed.
    fn reconcile(
        &self,
        wanted: BTreeSet<&Forward>,
        asked: &BTreeSet<Forward>,
        released: &BTreeSet<Forward>,
    ) -> Result<()> {
        let keeps_unknown = self.keeps_unknown.load(Ordering::Relaxed);
        let mut missing = wanted;
        let listed = self.call("list_hostfwd", json!({}))?;
        for entry in listed["entries"].as_array().into_iter().flatten() {
            let forward = Forward::deserialize(entry)?;
            let is_wanted = missing.remove(&forward);
            let may_close = !keeps_unknown || released.contains(&forward);
            if !is_wanted && may_close {
                self.call("remove_hostfwd", json!({"id": entry["id"]}))?;
            }
        }

        // Every port is tried, and the first error is returned.
        let mut outcome = Ok(());
        for forward in missing {
            let added = self.add(forward);
            if outcome.is_ok() && asked.contains(forward) {
                outcome = added;
            }
        }
        outcome
    }

    fn add(&self, forward: &Forward) -> Result<()> {
        let mut arguments = json!(forward);
        arguments["guest_port"] = forward.host_port.into();
        self.call("add_hostfwd", arguments)
            .context_with_code(Code::FailedPrecondition, || {
                format!(
                    "listen on {} port {}, which may be in use or below 1024",
                    forward.proto, forward.host_port
                )
            })?;
        Ok(())
    }

    /// Runs one command of slirp4netns's API, and returns its result.
    fn call(&self, command: &str, arguments: Value) -> Result<Value> {
        let request = json!({"execute": command, "arguments": arguments});
        self.exchange(&request).context("ask slirp4netns")
    }

    fn exchange(&self, request: &Value) -> Result<Value> {
        let mut socket = UnixStream::connect(&self.socket)?;
        socket.set_read_timeout(Some(Duration::from_secs(10)))?;
        socket.write_all(request.to_string().as_bytes())?;
        socket.shutdown(std::net::Shutdown::Write)?;

        let mut reply = Vec::new();
        socket.read_to_end(&mut reply)?;
        let reply: Value = serde_json::from_slice(&reply)?;
        ensure!(
            reply["error"].is_null(),
            "{}",
            reply["error"]["desc"].as_str().unwrap_or_default()
        );
        Ok(reply.get("return").unwrap_or(&reply).clone())
    }
}

impl Forward {
    /// Returns whether both need the same port. Their addresses do not matter.
    fn clashes_with(&self, other: &Self) -> bool {
        self.proto == other.proto && self.host_port == other.host_port
    }

    fn of(port: &Port) -> Self {
        let host_addr = if port.host_ip.is_empty() {
            "0.0.0.0".into()
        } else {
            port.host_ip.clone()
        };
        Self {
            proto: port.protocol.clone(),
            host_addr,
            host_port: port.host_port,
        }
    }
}
