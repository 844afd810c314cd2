use super::*;

const POD: &str = "apiVersion: v1
kind: Pod
metadata: {name: web}
spec:
  containers:
  - name: app
    image: busybox
";

fn translate_bytes(bytes: &[u8], ignored: &[&str]) -> Result<Translation> {
    let manifest = Manifest {
        documents: documents::parse("pod.yaml", bytes)?,
        ignored: ignored.iter().map(ToString::to_string).collect(),
    };
    manifest.translate(&Facts::default())
}

/// Translates the pod with more lines at its end.
fn translate(more: &str) -> Translation {
    translate_bytes(format!("{POD}{more}").as_bytes(), &[]).unwrap()
}

fn error_of(text: &str) -> String {
    format!("{:#}", translate_bytes(text.as_bytes(), &[]).err().unwrap())
}

#[test]
fn every_field_that_is_not_honoured_is_named_unless_it_is_ignored() {
    let text = format!(
        "{POD}    lifecycle: {{preStop: {{sleep: {{seconds: 1}}}}}}
    resources: {{limits: {{cpu: 1, example.com/gpu: 1}}}}
  affinity: {{}}
  nodeSelector: {{disk: ssd}}
  volumes:
  - {{name: a, nfs: {{server: x}}}}
  - {{name: b, emptyDir: {{sizeLimit: 1Gi}}}}
"
    );
    let error = error_of(&text);
    let paths: Vec<_> = error
        .lines()
        .filter_map(|line| line.strip_prefix("pod.yaml: spec."))
        .collect();
    assert_eq!(
        paths,
        [
            "containers[0].lifecycle",
            "containers[0].resources.limits.example.com/gpu",
            "affinity",
            "nodeSelector",
            "volumes[0].nfs",
            "volumes[1].emptyDir.sizeLimit"
        ]
    );

    let ignored = [
        "lifecycle",
        "example.com/gpu",
        "affinity",
        "nodeSelector",
        "nfs",
        "sizeLimit",
    ];
    let translation = translate_bytes(text.as_bytes(), &ignored).unwrap();
    assert_eq!(translation.containers[0].request.millicpus, 1000);
}

#[test]
fn a_file_from_windows_gives_the_same_requests() {
    let text = format!(
        "{POD}    args:\n    - |\n      one\n      two\n  volumes: [{{name: v, configMap: {{name: c, defaultMode: 0440}}}}]
---\napiVersion: v1\nkind: ConfigMap\nmetadata: {{name: c}}\ndata:\n  key: |\n    a\n    b\n"
    );
    let windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    let utf16 = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();

    for bytes in [text.into_bytes(), windows.into_bytes(), utf16] {
        let translation = translate_bytes(&bytes, &[]).unwrap();
        assert_eq!(translation.containers[0].request.args, ["one\ntwo\n"]);
        let file = &translation.volumes[0].content.as_ref().unwrap().files[0];
        assert_eq!(
            (file.content.as_slice(), file.mode),
            (&b"a\nb\n"[..], 0o440)
        );
    }
}

#[test]
fn references_to_variables_follow_the_rules_of_kubernetes() {
    let translation = translate(
        "    env:
    - {name: EARLY, value: $(A)}
    - {name: A, value: a}
    - {name: LATE, value: $(A)$(A)}
    args: [$$(A), $$$(A), $(B), $A, $(A, é$, $(EARLY)]
",
    );
    let app = &translation.containers[0].request;
    assert_eq!(app.env, ["EARLY=$(A)", "A=a", "LATE=aa"]);
    assert_eq!(app.args, ["$(A)", "$a", "$(B)", "$A", "$(A", "é$", "$(A)"]);
}

#[test]
fn a_mistake_is_named_by_its_path_and_shows_no_secret() {
    let secret = "---\napiVersion: v1\nkind: Secret\nmetadata: {name: s}\n";
    for (more, expected) in [
        (
            "    tty: 3\n".into(),
            "spec.containers[0].tty must be true or false",
        ),
        (
            "    env: [{name: A, value: 1}]\n".into(),
            "env[0].value must be a string",
        ),
        (
            "    envFrom: [{secretRef: {name: s}}]\n".into(),
            "names the Secret \"s\"",
        ),
        (
            "    volumeMounts: [{name: v, mountPath: /v}]\n".into(),
            "names no volume",
        ),
        (
            "  - {name: app, image: x}\n".into(),
            "containers[1].name is that of an earlier",
        ),
        (
            "    resources: {requests: {memory: 9000Ti}}\n".into(),
            "more than this machine has",
        ),
        ("    image: twice\n".into(), "duplicate entry"),
        (
            "---\nkind: Service\n".into(),
            "document 2: kind is \"Service\"",
        ),
        (format!("---\n{POD}"), "is a second Pod"),
        (
            format!("{secret}data: {{key: hunter2!}}\n"),
            "data.key is not base64",
        ),
        (
            format!("{secret}stringData: {{../key: hunter2}}\n"),
            "has the key \"../key\"",
        ),
    ] {
        let error = error_of(&format!("{POD}{more}"));
        assert!(
            error.contains(expected) && !error.contains("hunter2"),
            "{error}"
        );
    }
    assert_eq!(error_of("# nothing\n"), "the manifest has no Pod");
}

#[test]
fn limits_weights_and_the_default_app_are_as_in_a_cluster() {
    let translation = translate(
        "    resources: {limits: {cpu: 500m, memory: 2Mi}}
  initContainers: [{name: side, image: busybox, restartPolicy: Always}]",
    );
    let shares = translation
        .containers
        .iter()
        .map(|it| it.request.cpu_shares);
    assert_eq!(Vec::from_iter(shares), [2, 512]);
    let pod = translation.pod;
    assert_eq!((pod.memory_limit, pod.millicpus), (2 << 20, 500));
    assert_eq!(
        pod.annotations["kubectl.kubernetes.io/default-container"],
        "app"
    );
}

#[test]
fn a_mount_never_gets_more_than_it_asks_for() {
    let with_mount = |mount: &str| {
        format!(
            "{POD}    env: [{{name: EMPTY, value: ''}}]
    volumeMounts: [{{name: data, mountPath: /data, {mount}}}]
  securityContext: {{fsGroup: 2000}}
  volumes: [{{name: data, persistentVolumeClaim: {{claimName: store, readOnly: true}}}}]"
        )
    };
    let translation = translate_bytes(with_mount("").as_bytes(), &[]).unwrap();
    assert_eq!(translation.containers[0].request.volumes[0].group, None);

    let propagating = with_mount("recursiveReadOnly: Enabled, mountPropagation: HostToContainer");
    assert!(error_of(&propagating).contains("recursiveReadOnly needs readOnly"));

    assert!(error_of(&with_mount("subPathExpr: $(TYPO)")).contains("uses TYPO"));
    for name in ["EMPTY", "UNKNOWN"] {
        let text = with_mount(&format!("subPathExpr: $({name})"));
        let manifest = Manifest {
            documents: documents::parse("pod.yaml", text.as_bytes()).unwrap(),
            ignored: Vec::new(),
        };
        let running = Facts {
            id: "1".into(),
            ..Facts::default()
        };
        let error = manifest.translate(&running).err().unwrap().to_string();
        assert!(
            error.contains(&format!("uses {name}, which has no value")),
            "{error}"
        );
    }
}
