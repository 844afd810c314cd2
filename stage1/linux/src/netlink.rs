//! Speaks as much route netlink as is needed to copy a network into a guest and to shape one.
//!
//! Messages are handled as bytes, and not with `netlink-packet-route`. The host's addresses and
//! routes must reach a guest with every attribute as the kernel wrote it, so there is nothing to
//! gain from parsing them. That crate's parsers would also be in the program that every pod runs.

use std::io;
use std::os::fd::OwnedFd;

use rustix::buffer::spare_capacity;
use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};

const HEADER_SIZE: usize = 16;
const NESTED_AND_BYTE_ORDER_BITS: u16 = 0xc000;

/// A route netlink socket. Each call waits for the kernel's answer.
pub struct Netlink(OwnedFd);

/// The body of a message or of a nested attribute: a fixed head, and then attributes.
#[derive(Default)]
pub struct Body(pub Vec<u8>);

impl Body {
    /// Starts a body with a head of 32-bit fields.
    pub fn of(fields: &[u32]) -> Self {
        Self(
            fields
                .iter()
                .flat_map(|field| field.to_ne_bytes())
                .collect(),
        )
    }

    /// Starts a body with a `struct ifinfomsg`. It brings the link up if `up` is set, and otherwise
    /// leaves its state alone.
    pub fn of_link(index: u32, up: bool) -> Self {
        Self::of(&[0, index, up.into(), up.into()])
    }

    /// Appends an attribute.
    pub fn with(mut self, kind: u16, value: impl AsRef<[u8]>) -> Self {
        let value = value.as_ref();
        let length = u16::try_from(4 + value.len()).unwrap_or(u16::MAX);
        self.0.extend(length.to_ne_bytes());
        self.0.extend(kind.to_ne_bytes());
        self.0.extend_from_slice(value);
        self.0.resize(self.0.len().next_multiple_of(4), 0);
        self
    }

    /// Appends an attribute that holds a NUL-terminated string.
    pub fn with_text(self, kind: u16, text: &str) -> Self {
        self.with(kind, format!("{text}\0"))
    }
}

impl AsRef<[u8]> for Body {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

/// Returns the kind and value of each attribute in `bytes`, up to the first malformed one.
pub fn attributes(mut bytes: &[u8]) -> impl Iterator<Item = (u16, &[u8])> {
    std::iter::from_fn(move || {
        let &[a, b, c, d] = bytes.first_chunk()?;
        let length = usize::from(u16::from_ne_bytes([a, b]));
        let value = bytes.get(4..length)?;
        bytes = bytes.get(length.next_multiple_of(4)..).unwrap_or_default();
        Some((
            u16::from_ne_bytes([c, d]) & !NESTED_AND_BYTE_ORDER_BITS,
            value,
        ))
    })
}

/// Reads a number in native byte order. Returns `None` if `bytes` is too short.
pub fn number_at(bytes: &[u8], offset: usize) -> Option<u32> {
    Some(u32::from_ne_bytes(*bytes.get(offset..)?.first_chunk()?))
}

/// A network interface.
pub struct Link {
    /// Its number in its network namespace.
    pub index: u32,
    /// Its name, such as `eth0`.
    pub name: String,
    /// Its type, such as `veth`. This is empty for hardware.
    pub kind: String,
    /// Its hardware address, which may be empty.
    pub mac: Vec<u8>,
    /// The size of the largest packet that it sends, in bytes.
    pub mtu: u32,
    /// The index of a veth's other end, in that end's namespace.
    pub peer: Option<u32>,
    flags: u32,
}

impl Link {
    /// Returns whether the link has a flag, such as `IFF_UP`.
    pub fn has(&self, flag: libc::c_int) -> bool {
        self.flags & flag.unsigned_abs() != 0
    }

    fn parse(body: &[u8]) -> Option<Self> {
        let rest = body.get(16..)?;
        let link_info = find_attribute(rest, libc::IFLA_LINKINFO);
        Some(Self {
            index: number_at(body, 4)?,
            flags: number_at(body, 8)?,
            name: find_text(rest, libc::IFLA_IFNAME),
            kind: find_text(link_info, libc::IFLA_INFO_KIND),
            peer: number_at(find_attribute(rest, libc::IFLA_LINK), 0),
            mac: find_attribute(rest, libc::IFLA_ADDRESS).into(),
            mtu: number_at(find_attribute(rest, libc::IFLA_MTU), 0)?,
        })
    }
}

/// Returns the value of an attribute, which is empty if the attribute is missing.
fn find_attribute(bytes: &[u8], wanted: u16) -> &[u8] {
    attributes(bytes)
        .find(|(kind, _)| *kind == wanted)
        .map(|(_, value)| value)
        .unwrap_or_default()
}

fn find_text(bytes: &[u8], wanted: u16) -> String {
    let text = String::from_utf8_lossy(find_attribute(bytes, wanted));
    text.trim_end_matches('\0').to_owned()
}

impl Netlink {
    /// Opens a socket in the calling thread's network namespace.
    pub fn open() -> io::Result<Self> {
        Ok(Self(rustix::net::socket_with(
            AddressFamily::NETLINK,
            SocketType::RAW,
            SocketFlags::CLOEXEC,
            None,
        )?))
    }

    /// Sends a request about an object that exists.
    pub fn change(&self, kind: u16, body: impl AsRef<[u8]>) -> io::Result<()> {
        self.call(kind, libc::NLM_F_ACK, body.as_ref())?;
        Ok(())
    }

    /// Sends a request that may create an object.
    pub fn create(&self, kind: u16, body: impl AsRef<[u8]>) -> io::Result<()> {
        self.call(kind, libc::NLM_F_ACK | libc::NLM_F_CREATE, body.as_ref())?;
        Ok(())
    }

    /// Returns the bodies of all objects of a kind, in every address family.
    pub fn dump(&self, kind: u16) -> io::Result<Vec<Vec<u8>>> {
        self.call(kind, libc::NLM_F_DUMP, &[0; 16])
    }

    /// Returns every link in the namespace.
    pub fn links(&self) -> io::Result<Vec<Link>> {
        let bodies = self.dump(libc::RTM_GETLINK)?;
        Ok(bodies.iter().filter_map(|body| Link::parse(body)).collect())
    }

    /// Sends all that arrives on the link `from` out of the link `to`.
    pub fn redirect(&self, from: u32, to: u32) -> io::Result<()> {
        const INGRESS: u32 = 0xffff_0000;
        const PARENT_OF_INGRESS: u32 = 0xffff_fff1;
        const STOLEN: u32 = 4;
        const EGRESS_REDIRECT: u32 = 1;
        const MIRRED_PARAMETERS: u16 = 2;
        const FIRST_ACTION: u16 = 1;
        const ACTION_NAME: u16 = 1;
        const ACTION_OPTIONS: u16 = 2;
        const U32_SELECTOR: u16 = 5;
        const U32_ACTIONS: u16 = 7;

        self.create(
            libc::RTM_NEWQDISC,
            Body::of(&[0, from, INGRESS, PARENT_OF_INGRESS, 0])
                .with_text(libc::TCA_KIND, "ingress"),
        )?;

        let parameters = Body::of(&[0, 0, STOLEN, 0, 0, EGRESS_REDIRECT, to]);
        let mirred = Body::default().with(MIRRED_PARAMETERS, parameters);
        let action = Body::default()
            .with_text(ACTION_NAME, "mirred")
            .with(ACTION_OPTIONS, mirred);
        let actions = Body::default().with(FIRST_ACTION, action);

        // The selector is final, and has one key that matches anything.
        let selector = [&[1, 0, 1][..], &[0; 13 + 16]].concat();
        let every_protocol = u32::from(3_u16.to_be());
        let filter = Body::of(&[0, from, 0, INGRESS, 1 << 16 | every_protocol])
            .with_text(libc::TCA_KIND, "u32");
        self.create(
            libc::RTM_NEWTFILTER,
            filter.with(
                libc::TCA_OPTIONS,
                Body::default()
                    .with(U32_SELECTOR, selector)
                    .with(U32_ACTIONS, actions),
            ),
        )
    }

    /// Sends one request, and returns the bodies of the replies.
    fn call(&self, kind: u16, flags: libc::c_int, body: &[u8]) -> io::Result<Vec<Vec<u8>>> {
        let length = u32::try_from(HEADER_SIZE + body.len()).map_err(io::Error::other)?;
        let flags = u16::try_from(flags | libc::NLM_F_REQUEST).map_err(io::Error::other)?;
        let request = [
            &length.to_ne_bytes()[..],
            &kind.to_ne_bytes(),
            &flags.to_ne_bytes(),
            &[0; 8],
            body,
        ]
        .concat();
        rustix::net::send(&self.0, &request, SendFlags::empty())?;
        self.receive_replies()
    }

    fn receive_replies(&self) -> io::Result<Vec<Vec<u8>>> {
        let mut bodies = Vec::new();
        let mut buffer = Vec::with_capacity(64 << 10);
        loop {
            buffer.clear();
            rustix::net::recv(&self.0, spare_capacity(&mut buffer), RecvFlags::empty())?;
            let mut rest = buffer.as_slice();
            while let Some(length) = number_at(rest, 0).map(|length| length as usize) {
                let body = rest
                    .get(HEADER_SIZE..length)
                    .ok_or(io::ErrorKind::InvalidData)?;
                let kind = u16::from_ne_bytes([rest[4], rest[5]]);
                if matches!(kind.into(), libc::NLMSG_DONE | libc::NLMSG_ERROR) {
                    let errno = -number_at(body, 0).unwrap_or(0).cast_signed();
                    return if errno == 0 {
                        Ok(bodies)
                    } else {
                        Err(io::Error::from_raw_os_error(errno))
                    };
                }
                bodies.push(body.into());
                rest = rest.get(length.next_multiple_of(4)..).unwrap_or_default();
            }
        }
    }
}
