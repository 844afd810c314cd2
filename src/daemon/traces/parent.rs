//! Reads the `traceparent` header of W3C Trace Context, in which a caller names its own span.

/// The IDs of a span and of its trace.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SpanIds {
    pub trace: [u8; 16],
    pub span: [u8; 8],
}

/// Returns the caller's span, unless the header is malformed or the trace is not sampled.
pub fn sampled_parent(header: &str) -> Option<SpanIds> {
    const SAMPLED: u8 = 1;

    // A later version may have more fields after these.
    let mut fields = header.split('-');
    let [version] = decode(fields.next()?)?;
    let ids = SpanIds {
        trace: decode(fields.next()?)?,
        span: decode(fields.next()?)?,
    };
    let [flags] = decode(fields.next()?)?;

    let is_valid = version != 0xff && ids.trace != [0; 16] && ids.span != [0; 8];
    Some(ids).filter(|_| is_valid && flags & SAMPLED != 0)
}

fn decode<const N: usize>(digits: &str) -> Option<[u8; N]> {
    let mut bytes = [0; N];
    hex::decode_to_slice(digits, &mut bytes).ok()?;
    Some(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_sampled_and_well_formed_parent_counts() {
        let header = |trace: &str, flags: &str| {
            format!("00-{}-{}-{flags}", trace.repeat(16), "0b".repeat(8))
        };
        let ids = SpanIds {
            trace: [10; 16],
            span: [11; 8],
        };
        assert_eq!(sampled_parent(&header("0a", "03")), Some(ids));
        for bad in [
            header("0a", "00"),
            header("00", "01"),
            header("a", "01"),
            String::new(),
        ] {
            assert_eq!(sampled_parent(&bad), None, "{bad}");
        }
    }
}
