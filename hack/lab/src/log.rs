//! Reads an app's CRI log file, as strictly as kubelet does.

/// An app's output, put back together from the records of its log.
#[derive(Debug, Default)]
pub struct Log {
    /// What the app wrote to its standard output.
    pub stdout: String,
    /// What the app wrote to its standard error.
    pub stderr: String,
}

impl Log {
    /// Reads a log file, and panics at a malformed record.
    pub fn read(path: &str) -> Self {
        let bytes = std::fs::read(path).unwrap();
        let mut log = Self::default();
        for line in String::from_utf8_lossy(&bytes).split_inclusive('\n') {
            // A last line without a newline is still being written.
            if let Some(record) = line.strip_suffix('\n') {
                log.add_record(record);
            }
        }
        log
    }

    fn add_record(&mut self, record: &str) {
        let fields: Vec<_> = record.splitn(4, ' ').collect();
        let [time, stream, tag, payload] = fields[..] else {
            panic!("bad record {record:?}")
        };
        let has_timestamp = time.as_bytes().get(10) == Some(&b'T');
        assert!(
            has_timestamp && ["F", "P"].contains(&tag),
            "bad record {record:?}"
        );

        let text = match stream {
            "stdout" => &mut self.stdout,
            "stderr" => &mut self.stderr,
            _ => panic!("bad record {record:?}"),
        };
        text.push_str(payload);
        // The tag F marks the end of a line, and P a part of one.
        if tag == "F" {
            text.push('\n');
        }
    }
}
