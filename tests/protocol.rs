//! Our `cri.proto` is Kubernetes' protocol, name for name and number for number.

use std::collections::BTreeSet;
use std::path::Path;

use lab::shell::{repository, tool};
use protox::prost_reflect::DescriptorPool;

/// One line for each thing that a client can depend on.
fn facts(path: &Path) -> BTreeSet<String> {
    let file = protox::compile([path.file_name().unwrap()], [path.parent().unwrap()]).unwrap();
    let pool = DescriptorPool::from_file_descriptor_set(file).unwrap();
    let mut facts = BTreeSet::new();
    for message in pool.all_messages() {
        facts.insert(message.full_name().into());
        facts.extend(message.fields().map(|field| {
            let proto = field.field_descriptor_proto();
            let kind = (proto.label(), proto.r#type(), proto.type_name());
            format!("{} = {} {kind:?}", field.full_name(), field.number())
        }));
    }
    for list in pool.all_enums() {
        facts
            .extend(list.values().map(|value| {
                format!("{} {} = {}", list.full_name(), value.name(), value.number())
            }));
    }
    for service in pool.services() {
        facts.extend(service.methods().map(|method| {
            let proto = method.method_descriptor_proto();
            let streams = (proto.client_streaming(), proto.server_streaming());
            format!(
                "{} {} {} {streams:?}",
                method.full_name(),
                proto.input_type(),
                proto.output_type()
            )
        }));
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
