//! Tests that `proto/cri.proto` and `proto/nri.proto` have the same names and numbers as the
//! definitions that those protocols' owners publish.

use std::collections::BTreeSet;
use std::path::Path;

use lab::shell::{repository, tool};
use protox::prost_reflect::DescriptorPool;

/// Returns one line for each message, field, enum value and method in a `.proto` file.
fn facts(path: &Path) -> BTreeSet<String> {
    let file = protox::compile([path.file_name().unwrap()], [path.parent().unwrap()]).unwrap();
    let pool = DescriptorPool::from_file_descriptor_set(file).unwrap();
    let mut facts = BTreeSet::new();

    for message in pool.all_messages() {
        facts.insert(message.full_name().into());
        for field in message.fields() {
            let proto = field.field_descriptor_proto();
            let kind = (proto.label(), proto.r#type(), proto.type_name());
            facts.insert(format!(
                "{} = {} {kind:?}",
                field.full_name(),
                field.number()
            ));
        }
    }

    for list in pool.all_enums() {
        for value in list.values() {
            facts.insert(format!(
                "{} {} = {}",
                list.full_name(),
                value.name(),
                value.number()
            ));
        }
    }

    for service in pool.services() {
        for method in service.methods() {
            let proto = method.method_descriptor_proto();
            let streams = (proto.client_streaming(), proto.server_streaming());
            facts.insert(format!(
                "{} {} {} {streams:?}",
                method.full_name(),
                proto.input_type(),
                proto.output_type()
            ));
        }
    }
    facts
}

#[test]
fn the_descriptors_agree() {
    let theirs = facts(&tool("cri-api.proto").canonicalize().unwrap());
    let ours = facts(&repository().join("proto/cri.proto"));
    assert!(theirs.len() > 500);
    assert_eq!(
        ours.symmetric_difference(&theirs).collect::<Vec<_>>(),
        [""; 0]
    );
}

#[test]
fn nacelles_messages_are_a_part_of_nris() {
    let theirs = facts(&tool("nri-api.proto").canonicalize().unwrap());
    let mut ours = facts(&repository().join("proto/nri.proto"));
    assert!(ours.len() > 300);
    ours.retain(|fact| !fact.contains(".Subject"));
    assert_eq!(ours.difference(&theirs).collect::<Vec<_>>(), [""; 0]);
}
