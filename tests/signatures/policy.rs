//! The policy's scopes and identities, and what nacelle cannot check.

use lab::node::assert_refused;
use lab::{Init, cli, in_node};

use super::*;

#[test]
fn the_most_specific_scope_decides_as_in_skopeo() {
    in_node(Init::Systemd, |node| {
        set_up(node);
        let name = push(node, "app");
        let [accept, reject] =
            ["insecureAcceptAnything", "reject"].map(|kind| json!([{"type": kind}]));
        let scopes = [
            "",
            "*.0.0.1",
            HOST,
            &format!("{HOST}/lab"),
            &format!("{HOST}/lab/app"),
            &name,
        ];

        // Each scope overrules all that are wider. The first two here never apply.
        let mut docker =
            json!({format!("{HOST}/lab/ap"): accept, format!("{HOST}/lab/app:v2"): accept});
        for (index, scope) in scopes.into_iter().enumerate() {
            let is_accepted = index % 2 == 1;
            docker[scope] = if is_accepted { &accept } else { &reject }.clone();
            set_policy(
                json!({"default": accept, "transports": {"docker": docker, "oci": {"": reject}}}),
            );
            assert_eq!(skopeo_accepts(&name), is_accepted, "{scope}");
            assert_eq!(node.try_pull(&name, None).is_ok(), is_accepted, "{scope}");
        }
    });
}

#[test]
fn signed_identities_match_as_in_skopeo() {
    in_node(Init::Systemd, |node| {
        set_up(node);
        let mut names = Vec::new();
        for (repository, signed_as) in [
            ("untagged", format!("{HOST}/lab/untagged")),
            ("tagged", format!("{HOST}/lab/tagged:v1")),
            ("other-tag", format!("{HOST}/lab/other-tag:v2")),
            ("mirrored", "vendor.example/team/mirrored:v1".into()),
        ] {
            let name = push(node, repository);
            sign(
                &name,
                "ours",
                &format!("{LEGACY} --sign-container-identity {signed_as}"),
            );
            names.push(format!("{HOST}/lab/{repository}@{}", digest_of(&name)));
            names.push(name);
        }

        let mut requirement = signed_by("ours");
        for (identity, accepted) in [
            (json!({"type": "matchExact"}), 1),
            (json!({"type": "matchRepoDigestOrExact"}), 3),
            (json!({"type": "matchRepository"}), 6),
            (
                json!({"type": "exactReference", "dockerReference": "vendor.example/team/mirrored:v1"}),
                2,
            ),
            (
                json!({"type": "exactRepository", "dockerRepository": "vendor.example/team/mirrored"}),
                2,
            ),
            (
                json!({"type": "remapIdentity", "prefix": format!("{HOST}/lab"), "signedPrefix": "vendor.example/team"}),
                2,
            ),
            (
                json!({"type": "remapIdentity", "prefix": format!("{HOST}/la"), "signedPrefix": "vendor.example/team"}),
                3,
            ),
        ] {
            requirement["signedIdentity"] = identity.clone();
            require(&[requirement.clone()]);
            let ours = Vec::from_iter(
                names
                    .iter()
                    .filter(|name| node.try_pull(name, None).is_ok()),
            );
            let skopeos = Vec::from_iter(names.iter().filter(|name| skopeo_accepts(name)));
            assert_eq!((&ours, ours.len()), (&skopeos, accepted), "{identity}");
        }

        require(&[
            json!({"type": "sigstoreSigned", "keyData": sh("base64 -w 0 /run/keys/ours.pub")}),
        ]);
        node.pull(&format!("{HOST}/lab/tagged:v1"));
        let untagged = node.try_pull(&format!("{HOST}/lab/untagged:v1"), None);
        assert_untrusted(untagged, "needs the signedIdentity matchRepository");
    });
}

#[test]
fn what_cannot_be_checked_is_refused_by_name() {
    in_node(Init::Systemd, |node| {
        set_up(node);
        let name = push(node, "app");
        sign(&name, "ours", BUNDLE);
        let with = |field: &str, value: Value| {
            let mut requirement = signed_by("ours");
            requirement[field] = value;
            requirement
        };
        for (requirement, phrase) in [
            (
                json!({"type": "signedBy", "keyType": "GPGKeys", "keyPath": "/key.gpg"}),
                "signedBy",
            ),
            (
                json!({"type": "sigstoreSigned", "fulcio": {}, "rekorPublicKeyPath": "/key"}),
                "fulcio",
            ),
            (json!({"type": "sigstoreSigned", "pki": {}}), "pki"),
            (
                with("signedIdentity", json!({"type": "matchRepoDigestOrExact"})),
                "matchRepoDigestOrExact",
            ),
            (
                with("rekorPublicKeyPath", "/key".into()),
                "rekorPublicKeyPath",
            ),
            (
                with("signedIdentity", json!({"type": "matchExact"})),
                "matchExact",
            ),
        ] {
            require(&[requirement]);
            assert_untrusted(node.try_pull(&name, None), phrase);
        }
    });
}

#[test]
fn a_broken_policy_allows_nothing_and_one_from_windows_works() {
    in_node(Init::Systemd, |node| {
        set_up(node);
        let name = push(node, "app");
        sign(&name, "ours", BUNDLE);
        let assert_broken = |phrase: &str| {
            assert_refused(
                node.try_pull(&name, None),
                Code::FailedPrecondition,
                &["signature-policy", phrase],
            );
            let (_, report, _) = cli::run("nacelle doctor");
            assert!(report.contains(phrase), "{report}");
        };

        require(&[signed_by("absent")]);
        assert_broken("/run/keys/absent.pub");
        sh("cp /run/keys/ours.key /run/keys/private.pub");
        require(&[signed_by("private")]);
        assert_broken("it has no PUBLIC KEY");
        set_policy(json!({"default": [{"type": "insecureAcceptAnything"}], "transport": {}}));
        assert_broken("unknown field `transport`");
        sh(&format!("rm {POLICY}"));
        assert_broken("No such file");

        require(&[signed_by("ours")]);
        sh(&format!(
            r"sed -i '1s/^/\xef\xbb\xbf/; s/$/\r/' {POLICY} /run/keys/ours.pub"
        ));
        node.pull(&name);
    });
}
