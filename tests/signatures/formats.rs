//! cosign's two formats, and the ways in which a signature can be the wrong one.

use lab::image::{Image, Layer};
use lab::node::assert_refused;
use lab::registry::{Registry, Response};
use lab::{Init, in_node};

use super::*;

/// Returns the name under which cosign attaches things to the image `name`, if it had this digest.
fn attachment(name: &str, digest: &str, flags: &str) -> String {
    let suffix = if flags == LEGACY { ".sig" } else { "" };
    format!(
        "{}:{}{suffix}",
        name.strip_suffix(":v1").unwrap(),
        digest.replace(':', "-")
    )
}

fn check_format(flags: &'static str) {
    in_node(Init::Systemd, |node| {
        set_up(node);
        require(&[signed_by("ours")]);
        let [good, wrong_key, unsigned, borrowed, attested] =
            ["good", "wrong-key", "unsigned", "borrowed", "attested"].map(|name| push(node, name));
        sign(&good, "theirs", flags);
        sign(&good, "ours", flags);
        sign(&wrong_key, "theirs", flags);
        sh(&format!(
            "newer-skopeo copy --quiet --all --insecure-policy --src-tls-verify=false --dest-tls-verify=false \
             docker://{} docker://{}",
            attachment(&good, &digest_of(&good), flags),
            attachment(&borrowed, &digest_of(&borrowed), flags)
        ));
        write("/run/predicate.json", "{}");
        let attest = "attest --yes --key ours.key --type custom --predicate /run/predicate.json";
        cosign(&format!("{attest} {flags} {attested}")).unwrap();

        let layers_before = sh("ls /var/lib/nacelle/layers");
        for (name, phrase) in [
            (
                &wrong_key,
                "no signature by a key that the signature policy names",
            ),
            (&unsigned, "it has no signature"),
            (&borrowed, "it has no signature"),
            (&attested, "it has no signature"),
        ] {
            assert_untrusted(node.try_pull(name, None), phrase);
            assert!(
                node.image(name).is_none() && !skopeo_accepts(name),
                "{name}"
            );
            // cosign itself takes an attestation in a bundle for a signature.
            assert_eq!(
                cosign_accepts(name, "ours"),
                *name == attested && flags == BUNDLE
            );
        }
        assert_eq!(sh("ls /var/lib/nacelle/layers"), layers_before);

        assert!(cosign_accepts(&good, "ours"));
        assert_eq!(skopeo_accepts(&good), flags == LEGACY);
        node.pull(&good);
        node.pull(&format!("{HOST}/lab/good@{}", digest_of(&good)));

        // An image on the node is checked again at each pull, and every requirement must hold.
        require(&[signed_by("ours"), signed_by("theirs")]);
        node.pull(&good);
        assert_untrusted(node.try_pull(&wrong_key, None), "no signature by a key");
        cosign("generate-key-pair --output-key-prefix new").unwrap();
        require(&[signed_by("new")]);
        assert_untrusted(node.try_pull(&good, None), "no signature by a key");
    });
}

#[test]
fn legacy_signatures() {
    check_format(LEGACY);
}

#[test]
fn bundles() {
    check_format(BUNDLE);
}

#[test]
fn a_bundle_is_found_although_the_hosts_file_is_invalid() {
    in_node(Init::Systemd, |node| {
        set_up(node);
        require(&[signed_by("ours")]);
        let good = push(node, "good");
        sign(&good, "ours", BUNDLE);
        write(
            format!("{}/{HOST}/hosts.toml", lab::runtime::CERTS_DIR),
            "server =",
        );
        node.pull(&good);
    });
}

#[test]
fn either_the_index_or_this_platforms_manifest_may_be_signed() {
    in_node(Init::Systemd, |node| {
        set_up(node);
        require(&[signed_by("ours")]);
        for (format, flags) in [LEGACY, BUNDLE].into_iter().enumerate() {
            for signed in ["index", "ours", "other"] {
                let repository = format!("lab/{signed}-{format}");
                let [ours, mut other] = ["ours", "other"].map(|platform| {
                    let layer = Layer::default().file(platform, &repository);
                    node.registry
                        .push("lab/part:v1", &Image::empty().layer(layer))
                });
                other["platform"] = json!({"os": "linux", "architecture": "mips"});
                let name = format!("{repository}:v1");
                let index = node
                    .registry
                    .push_index(&name, &[other.clone(), ours.clone()]);
                let name = copy(node, &name, &name);

                let descriptors = json!({"index": index, "ours": ours, "other": other});
                let digest = descriptors[signed]["digest"].as_str().unwrap();
                sign(&format!("{HOST}/{repository}@{digest}"), "ours", flags);
                assert_eq!(
                    node.try_pull(&name, None).is_ok(),
                    signed != "other",
                    "{name}"
                );
            }
        }
    });
}

/// cosign cannot verify what it signs with some imported keys, so openssl makes these signatures.
#[test]
fn each_kind_of_key_that_skopeo_takes() {
    in_node(Init::Systemd, |node| {
        set_up(node);
        for (key, options, hash) in [
            ("rsa", "RSA", "-digest sha256"),
            ("ed25519", "ED25519", ""),
            (
                "p384",
                "EC -pkeyopt ec_paramgen_curve:P-384",
                "-digest sha256",
            ),
            (
                "p521",
                "EC -pkeyopt ec_paramgen_curve:P-521",
                "-digest sha256",
            ),
        ] {
            let name = push(node, key);
            cosign(&format!("generate {name} >payload")).unwrap();
            sh(&format!(
                "cd /run/keys
                 openssl genpkey -quiet -algorithm {options} -out {key}.pem
                 openssl pkey -in {key}.pem -pubout -out {key}.pub
                 openssl pkeyutl -sign -rawin {hash} -inkey {key}.pem -in payload | base64 -w 0 >signature"
            ));
            cosign(&format!(
                "attach signature --payload payload --signature signature {name}"
            ))
            .unwrap();

            require(&[signed_by(key)]);
            assert!(skopeo_accepts(&name), "{name}");
            node.pull(&name);
        }
    });
}

#[test]
fn a_good_signature_is_found_behind_many_others() {
    in_node(Init::Systemd, |node| {
        set_up(node);
        require(&[signed_by("ours")]);
        let name = push(node, "app");
        sign(&name, "ours", LEGACY);
        let attached = attachment(&name, &digest_of(&name), LEGACY);
        let inspect = format!("newer-skopeo inspect --raw --tls-verify=false docker://{attached}");
        let mut manifest: Value = sh(&inspect).parse().unwrap();
        let mut forged = manifest["layers"][0].clone();
        forged["annotations"]["dev.cosignproject.cosign/signature"] = "AAAA".into();
        manifest["layers"]
            .as_array_mut()
            .unwrap()
            .extend(vec![forged; 50]);
        let (_, tag) = attached.rsplit_once(':').unwrap();
        sh(&format!(
            "curl -sf -X PUT -H 'Content-Type: {}' --data '{manifest}' {HOST}/v2/lab/app/manifests/{tag}",
            manifest["mediaType"].as_str().unwrap()
        ));

        assert!(cosign_accepts(&name, "ours"));
        node.pull(&name);
    });
}

/// Debian's registry has no API for referrers, so a mirror in front of it answers that.
#[test]
fn bundles_are_found_through_the_referrers_api_and_an_outage_is_no_verdict() {
    in_node(Init::Systemd, |node| {
        set_up(node);
        require(&[signed_by("ours")]);
        let name = push(node, "app");
        sign(&name, "ours", BUNDLE);
        let list = attachment(&name, &digest_of(&name), BUNDLE);
        let list = sh(&format!(
            "newer-skopeo inspect --raw --tls-verify=false docker://{list}"
        ));

        let front = Registry::start();
        write(
            format!("{CERTS_DIR}/{HOST}/hosts.toml"),
            format!("server = 'http://{}'", front.host),
        );
        let serve_referrers = |answer: Response| {
            front.filter_responses(move |request, _| {
                if request.path.contains("/referrers/") {
                    answer.clone()
                } else if request.path.contains("/manifests/sha256-") {
                    Response::new(404, "")
                } else {
                    Response::new(307, "")
                        .header("Location", format!("http://{HOST}{}", request.path))
                }
            });
        };

        serve_referrers(Response::new(503, ""));
        assert_refused(
            node.try_pull(&name, None),
            Code::Unavailable,
            &["fetch its signatures"],
        );
        serve_referrers(Response::new(200, r#"{"manifests": []}"#));
        assert_untrusted(node.try_pull(&name, None), "it has no signature");
        serve_referrers(Response::new(200, list));
        node.pull(&name);
    });
}
