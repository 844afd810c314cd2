//! A small read-only registry on loopback, which can be made to misbehave. It ignores the host in
//! an image's name, so one registry can mirror all others.

mod http;

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::Bytes;
use serde_json::{Value, json};

use self::http::read_request;
pub use self::http::{Request, Response};
use crate::image::{Image, OCI, digest};

/// A function that gets each correct response, and returns the one to send instead.
type ResponseFilter = Arc<dyn Fn(&Request, Response) -> Response + Send + Sync>;

#[derive(Default)]
struct State {
    /// The media type and the content of each blob and manifest, by its digest.
    blobs: HashMap<String, (String, Bytes)>,
    /// The digest that each `repository:tag` stands for.
    tags: HashMap<String, String>,
    requests: Vec<Request>,
    response_filter: Option<ResponseFilter>,
}

/// A running registry. Its clones are handles to the same one.
#[derive(Clone)]
pub struct Registry {
    /// The registry's address, as `IP:PORT`.
    pub host: String,
    state: Arc<Mutex<State>>,
}

impl Registry {
    /// Starts an empty registry on a free port. It serves until the process exits.
    pub fn start() -> Self {
        Self::start_on("127.0.0.1:0")
    }

    /// Starts an empty registry on an address of the caller's node, which other nodes can reach.
    pub fn start_on(address: &str) -> Self {
        let listener = TcpListener::bind(address).unwrap();
        let registry = Self {
            host: listener.local_addr().unwrap().to_string(),
            state: Arc::default(),
        };
        let server = registry.clone();
        std::thread::spawn(move || {
            for socket in listener.incoming().flatten() {
                let server = server.clone();
                std::thread::spawn(move || server.serve(socket));
            }
        });
        registry
    }

    /// Adds an image under `name`, which is `repository:tag`. Returns the descriptor of its
    /// manifest.
    pub fn push(&self, name: &str, image: &Image) -> Value {
        let layers: Vec<_> = image
            .layers
            .iter()
            .map(|(media_type, blob)| self.add_blob(media_type, blob))
            .collect();
        let config = self.add_blob(
            &format!("{OCI}.config.v1+json"),
            image.config.to_string().as_bytes(),
        );
        let manifest = json!({
            "schemaVersion": 2,
            "mediaType": format!("{OCI}.manifest.v1+json"),
            "config": config,
            "layers": layers,
        });
        self.push_document(name, manifest)
    }

    /// Adds an index that lists the descriptors in `manifests`. Returns the index's own descriptor.
    pub fn push_index(&self, name: &str, manifests: &[Value]) -> Value {
        let index = json!({
            "schemaVersion": 2,
            "mediaType": format!("{OCI}.index.v1+json"),
            "manifests": manifests,
        });
        self.push_document(name, index)
    }

    /// Adds a manifest or an index without checking it. Returns its descriptor.
    pub fn push_document(&self, name: &str, document: Value) -> Value {
        let descriptor = self.add_blob(
            document["mediaType"].as_str().unwrap(),
            document.to_string().as_bytes(),
        );
        self.state
            .lock()
            .unwrap()
            .tags
            .insert(name.into(), descriptor["digest"].as_str().unwrap().into());
        descriptor
    }

    /// Adds a blob, and returns its descriptor.
    pub fn add_blob(&self, media_type: &str, content: &[u8]) -> Value {
        let digest = digest(content);
        self.state
            .lock()
            .unwrap()
            .blobs
            .entry(digest.clone())
            .or_insert_with(|| (media_type.into(), Bytes::copy_from_slice(content)));
        json!({"mediaType": media_type, "digest": digest, "size": content.len()})
    }

    /// From now on, passes each correct response to `filter`, and sends what that returns instead.
    pub fn filter_responses(
        &self,
        filter: impl Fn(&Request, Response) -> Response + Send + Sync + 'static,
    ) {
        self.state.lock().unwrap().response_filter = Some(Arc::new(filter));
    }

    /// Makes the registry answer as a cloud's does. It is 30 ms away, and sends 25 MB a second on each
    /// connection.
    pub fn move_far_away(&self) {
        self.filter_responses(|request, response| {
            let round_trips = if request.is_first { 2 } else { 1 };
            std::thread::sleep(round_trips * Duration::from_millis(30));
            Response {
                bytes_per_second: Some(25_000_000),
                ..response
            }
        });
    }

    /// Returns the requests that have arrived since the last call.
    pub fn take_requests(&self) -> Vec<Request> {
        std::mem::take(&mut self.state.lock().unwrap().requests)
    }

    /// Answers the requests of one connection until either side ends it. The result means nothing,
    /// and is an `Option` only so that `?` can end the connection.
    fn serve(&self, mut socket: TcpStream) -> Option<()> {
        socket.set_nodelay(true).ok()?;
        let mut reader = BufReader::new(socket.try_clone().ok()?);
        let mut is_first = true;
        loop {
            let first_byte = reader.fill_buf().ok()?.first()?;
            if !first_byte.is_ascii_uppercase() {
                // The client is trying TLS. This is how servers of plain HTTP answer that.
                return socket.write_all(b"HTTP/1.1 400 Bad Request\r\n\r\n").ok();
            }

            let request = read_request(&mut reader, std::mem::take(&mut is_first))?;
            let response = self.respond_to(&request);
            if response.status == 0 {
                return None;
            }
            response.write_head(&mut socket).ok()?;
            if request.method != "HEAD" {
                response.write_body(&mut socket).ok()?;
            }
            if response.cut_at.is_some() {
                return None;
            }
        }
    }

    /// Records a request, and returns the response that is to be sent.
    fn respond_to(&self, request: &Request) -> Response {
        let mut state = self.state.lock().unwrap();
        state.requests.push(request.clone());
        let response = state.answer(request);
        let filter = state.response_filter.clone();
        // The filter may block or call the registry, so it runs without the lock.
        drop(state);
        match filter {
            Some(filter) => filter(request, response),
            None => response,
        }
    }
}

impl State {
    /// Returns the correct response to a request.
    fn answer(&self, request: &Request) -> Response {
        let path = request.path.split('?').next().unwrap();
        if path == "/v2/" {
            return Response::new(200, "{}");
        }
        if path.contains("/referrers/") {
            return Response::new(404, "");
        }
        let blob = self
            .digest_at(path)
            .and_then(|digest| self.blobs.get_key_value(digest));
        let Some((digest, (media_type, content))) = blob else {
            return Response::new(
                404,
                r#"{"errors":[{"code":"MANIFEST_UNKNOWN","message":"manifest unknown"}]}"#,
            );
        };

        let mut response = Response::new(200, "");
        response.body = content.clone();
        if let Some(range) = asked_range(request, content.len()) {
            let stated = format!("bytes {}-{}/{}", range.start, range.end - 1, content.len());
            response = Response::new(206, "").header("Content-Range", stated);
            response.body = content.slice(range);
        }
        response
            .header("Content-Type", media_type)
            .header("Docker-Content-Digest", digest)
    }

    /// Returns the digest that a path asks for, either by a manifest's tag or in its last
    /// component.
    fn digest_at<'a>(&'a self, path: &'a str) -> Option<&'a str> {
        if let Some(rest) = path.strip_prefix("/v2/")
            && let Some((repository, tag)) = rest.rsplit_once("/manifests/")
            && !tag.contains(':')
        {
            let digest = self.tags.get(&format!("{repository}:{tag}"))?;
            return Some(digest);
        }
        let (_, digest) = path.rsplit_once('/')?;
        Some(digest)
    }
}

/// Returns the bytes that a request's `Range` header asks for, of a blob of this size.
fn asked_range(request: &Request, size: usize) -> Option<Range<usize>> {
    let range = request.headers.get("range")?;
    let (first, last) = range.strip_prefix("bytes=")?.split_once('-')?;
    let end = last.parse().map_or(size, |last: usize| size.min(last + 1));
    Some(first.parse().ok()?..end)
}
