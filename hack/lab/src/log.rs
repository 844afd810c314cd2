//! Reading a CRI log, as strictly as kubelet does.

#[derive(Debug, Default)]
pub struct Log {
    pub stdout: String,
    pub stderr: String,
}

impl Log {
    pub fn read(path: &str) -> Self {
        let bytes = std::fs::read(path).unwrap();
        let mut log = Self::default();
        // The last record may be on its way.
        for record in String::from_utf8_lossy(&bytes)
            .split_inclusive('\n')
            .filter_map(|line| line.strip_suffix('\n'))
        {
            let [time, stream, tag, payload] = record.splitn(4, ' ').collect::<Vec<_>>()[..] else {
                panic!("bad record {record:?}")
            };
            assert!(
                time.as_bytes().get(10) == Some(&b'T') && ["F", "P"].contains(&tag),
                "bad record {record:?}"
            );
            let text = match stream {
                "stdout" => &mut log.stdout,
                "stderr" => &mut log.stderr,
                _ => panic!("bad record {record:?}"),
            };
            text.push_str(payload);
            text.push_str(if tag == "F" { "\n" } else { "" });
        }
        log
    }
}
