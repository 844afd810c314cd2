//! Several plugins: their order, their conflicts, and validation.

use lab::node::assert_refused;
use lab::nri::{Plugin, update};
use lab::request::{app, idle};
use lab::{Code, Init, in_node};
use serde_json::json;

use super::allow_plugins_time;

#[test]
fn a_later_plugin_sees_an_earlier_ones_changes_and_must_remove_one_to_replace_it() {
    in_node(Init::Systemd, |node| {
        allow_plugins_time(node);
        let second = Plugin::start("20-second", json!({}));
        let first = Plugin::start("10-first", json!({}));
        let web = node.run_host_network_pod();
        let variable = |key: &str, value: &str| json!({"key": key, "value": value});

        first.adjust(json!({"env": [variable("A", "first"), variable("B", "first")]}));
        second.adjust(json!({"env": [variable("A", "second"), variable("-A", "")]}));
        assert_eq!(
            node.output_of(&web, app("app", "echo $A $B")),
            "second first"
        );
        let seen = second.wait_for("CreateContainer")["container"]["env"].to_string();
        assert!(seen.contains("A=first"), "{seen}");

        let shares = json!({"cpu": {"shares": {"value": 5}}});
        for (adjustment, field) in [
            (json!({"env": [variable("A", "1")]}), "Env A"),
            (json!({"annotations": {"note": "1"}}), "Annotations note"),
            (json!({"args": ["true"]}), "Args"),
            (json!({"linux": {"resources": shares}}), "CPUShares"),
            (
                json!({"linux": {"oom_score_adj": {"value": 5}}}),
                "OomScoreAdj",
            ),
        ] {
            first.adjust(adjustment.clone());
            second.adjust(adjustment);
            let outcome = node.try_create(&web, idle("app"));
            assert_refused(
                outcome,
                Code::FailedPrecondition,
                &["10-first", "20-second", field],
            );
        }

        first.adjust(json!({"args": ["echo", "first"]}));
        second.adjust(json!({"args": ["", "echo", "second"]}));
        assert_eq!(node.output_of(&web, idle("app")), "second");

        let other = node.try_create(&web, idle("other")).unwrap();
        let script = json!({"CreateContainer": {"answer": {"update": [update(&other, shares)]}}});
        first.follow(script.clone());
        second.follow(script);
        let outcome = node.try_create(&web, idle("app"));
        assert_refused(
            outcome,
            Code::FailedPrecondition,
            &["10-first", "20-second", &other],
        );
        assert_eq!(
            node.status(&other)
                .resources
                .unwrap()
                .linux
                .unwrap()
                .cpu_shares,
            0
        );
    });
}

#[test]
fn a_validator_sees_who_has_asked_for_what_and_its_rejection_changes_nothing() {
    in_node(Init::Systemd, |node| {
        allow_plugins_time(node);
        let web = node.run_host_network_pod();
        let other = node.add(&web, idle("other"));
        let answer = json!({
            "adjust": {"env": [{"key": "ADDED", "value": "1"}]},
            "update": [update(&other, json!({"cpu": {"shares": {"value": 5}}}))],
        });
        let _adjuster = Plugin::start(
            "10-adjuster",
            json!({"CreateContainer": {"answer": answer}}),
        );
        let rejecting = json!({"ValidateContainerAdjustment": {"error": "no variables"}});
        let validator = Plugin::start("20-validator", rejecting);

        let outcome = node.try_create(&web, idle("app"));
        assert_refused(
            outcome,
            Code::PermissionDenied,
            &["20-validator", "no variables"],
        );
        assert_eq!(node.apps().len(), 1);
        assert_eq!(
            node.status(&other)
                .resources
                .unwrap()
                .linux
                .unwrap()
                .cpu_shares,
            0
        );

        let asked = validator.wait_for("ValidateContainerAdjustment");
        let id = asked["container"]["id"].as_str().unwrap();
        assert!(!asked["container"]["env"].to_string().contains("ADDED"));
        assert_eq!(asked["adjust"]["env"][0]["key"], "ADDED");
        assert_eq!(asked["update"][0]["container_id"], other);
        assert_eq!(
            asked["plugins"][0],
            json!({"name": "adjuster", "index": "10"})
        );
        // NRI numbers the environment 6, and CPU shares 16.
        let owners = &asked["owners"]["owners"];
        assert_eq!(
            owners[id]["compound"]["6"]["owners"]["ADDED"],
            "10-adjuster"
        );
        assert_eq!(owners[&other]["simple"]["16"], "10-adjuster");
        assert_eq!(validator.wait_for("RemoveContainer")["container"]["id"], id);
    });
}
