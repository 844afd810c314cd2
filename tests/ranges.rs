//! Tests that a large layer is fetched in parts, and still arrives if a registry serves them badly.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Condvar, Mutex};
use std::time::Duration;

use lab::image::{Compression, Image, Layer};
use lab::load::pulls::{blob_digest, eight_layers};
use lab::registry::{Registry, Request, Response};
use lab::{Init, Node, in_node};

const MIB: usize = 1 << 20;
const NAME: &str = "lab/large:latest";

/// Returns an image with a layer of 30 MiB, no two parts of which are the same.
fn large_image() -> Image {
    let mut content = Vec::new();
    for block in 0..30 * 256_u32 {
        content.extend(block.to_le_bytes().repeat(1024));
    }
    Image::empty().layer(Layer::default().file("file", content))
}

/// Returns the offset that a request for a closed range starts at.
fn part_start(request: &Request) -> Option<usize> {
    let range = request.headers.get("range")?.strip_prefix("bytes=")?;
    let (first, last) = range.split_once('-')?;
    last.parse::<usize>().and(first.parse()).ok()
}

/// Pulls and removes the image. The digests prove that each byte has arrived in its place. Returns
/// the requests for the layer.
#[track_caller]
fn pull(node: &Node, image: &Image) -> Vec<Request> {
    node.registry.take_requests();
    assert_eq!(node.publish(NAME, image), image.id());
    node.remove_image(NAME);
    let mut requests = node.registry.take_requests();
    let blob = blob_digest(image, 0);
    requests.retain(|request| request.path.contains(&blob));
    requests
}

#[test]
fn parts_are_fetched_at_once_and_each_only_once() {
    in_node(Init::Systemd, |node| {
        // No part after the first is answered until four have been asked for.
        let (asked, another) = (Mutex::new(0), Condvar::new());
        node.registry.filter_responses(move |request, response| {
            if part_start(request).is_some_and(|start| start > 0) {
                let mut count = asked.lock().unwrap();
                *count += 1;
                another.notify_all();
                drop(another.wait_while(count, |count| *count < 4));
            }
            response
        });

        let requests = pull(node, &large_image());
        let mut starts: Vec<_> = requests
            .iter()
            .map(|one| part_start(one).unwrap())
            .collect();
        starts.sort();
        assert_eq!(starts, Vec::from_iter((0..=30 * MIB).step_by(4 * MIB)));
    });
}

#[test]
fn a_registry_that_ignores_or_refuses_ranges_sends_the_layer_once() {
    in_node(Init::Systemd, |node| {
        let image = large_image();
        let whole = Response::new(200, image.layers[0].1.clone());
        for (answer, expected) in [
            (whole, 1),
            (Response::new(416, ""), 2),
            (Response::new(400, ""), 2),
        ] {
            node.registry
                .filter_responses(move |request, response| match part_start(request) {
                    Some(_) => answer.clone(),
                    None => response,
                });
            assert_eq!(pull(node, &image).len(), expected);
        }
    });
}

#[test]
fn a_registry_that_answers_ranges_wrongly_still_gives_the_layer() {
    in_node(Init::Systemd, |node| {
        let image = large_image();
        let blob = Response::new(200, image.layers[0].1.clone());
        type Fault = fn(Response, &Response) -> Response;
        let faults: [(&str, Fault); 8] = [
            ("the whole blob", |_, blob| blob.clone()),
            ("a server error", |_, _| Response::new(501, "")),
            ("no answer", |_, _| Response::default()),
            ("no Content-Range", |part, _| Response {
                headers: Vec::new(),
                ..part
            }),
            ("another range", |part, _| {
                Response::new(206, part.body).header("Content-Range", "bytes 7-9/10")
            }),
            ("less than it says", |part, _| Response {
                body: part.body.slice(1..),
                ..part
            }),
            ("a broken connection", |part, _| Response {
                cut_at: Some(part.body.len() / 2),
                ..part
            }),
            ("other bytes under the right header", |part, _| Response {
                body: vec![1; part.body.len()].into(),
                ..part
            }),
        ];
        for (name, fault) in faults {
            for first_bad_byte in [0, 12 * MIB] {
                eprintln!("{name}, from byte {first_bad_byte}");
                let blob = blob.clone();
                node.registry.filter_responses(move |request, response| {
                    match part_start(request) {
                        Some(start) if start >= first_bad_byte => fault(response, &blob),
                        _ => response,
                    }
                });
                pull(node, &image);
            }
        }
    });
}

#[test]
fn wrong_bytes_in_a_part_of_a_compressed_layer_are_fetched_again() {
    in_node(Init::Systemd, |node| {
        let mut content = vec![0; 20 * MIB];
        fastrand::Rng::with_seed(1).fill(&mut content);
        let archive = Layer::default().file("file", content).finish();
        node.registry.filter_responses(|request, mut response| {
            if part_start(request).is_some_and(|start| start > 0) {
                response.body = vec![0xff; response.body.len()].into();
            }
            response
        });
        for compression in [Compression::Zstd, Compression::Gzip] {
            let requests = pull(node, &Image::empty().archive(archive.clone(), compression));
            assert!(!requests.last().unwrap().headers.contains_key("range"));
        }
    });
}

/// Makes the registry refuse a request for a blob with `status` while it is answering another. Each
/// answer takes `time`. Returns the count of refusals.
fn allow_one_request(node: &Node, status: u16, time: Duration) -> Arc<AtomicUsize> {
    let refusals = Arc::new(AtomicUsize::new(0));
    let (counter, busy) = (refusals.clone(), Mutex::new(()));
    node.registry.filter_responses(move |request, response| {
        if !request.path.contains("/blobs/") {
            return response;
        }
        let Ok(_busy) = busy.try_lock() else {
            counter.fetch_add(1, Ordering::Relaxed);
            return Response::new(status, "");
        };
        std::thread::sleep(time);
        response
    });
    refusals
}

#[test]
fn a_registry_that_limits_connections_still_gives_every_layer() {
    in_node(Init::Systemd, |node| {
        for status in [429, 503, 0] {
            for image in [large_image(), eight_layers("base", 0)] {
                let refusals = allow_one_request(node, status, Duration::from_millis(300));
                pull(node, &image);
                assert!(refusals.load(Ordering::Relaxed) > 0);
            }
        }
    });
}

#[test]
fn parts_come_straight_from_the_storage_until_its_url_expires() {
    in_node(Init::Systemd, |node| {
        let image = large_image();
        let storage = Registry::start();
        storage.push(NAME, &image);
        let (host, issued) = (storage.host.clone(), AtomicUsize::new(0));
        node.registry.filter_responses(move |request, response| {
            if part_start(request).is_none() {
                return response;
            }
            let path = request.path.split('?').next().unwrap();
            let number = issued.fetch_add(1, Ordering::Relaxed);
            Response::new(307, "").header("Location", format!("http://{host}{path}?url={number}"))
        });
        storage.filter_responses(|request, response| {
            if request.path.ends_with("url=0") && part_start(request).unwrap() >= 24 * MIB {
                return Response::new(403, "");
            }
            response
        });

        let requests = pull(node, &image);
        let mut starts: Vec<_> = requests
            .iter()
            .map(|one| part_start(one).unwrap())
            .collect();
        starts.sort();
        assert_eq!(starts, [0, 24 * MIB, 28 * MIB]);
    });
}
