//! Route netlink, as far as copying a network into a guest and shaping one need it. Messages stay bytes.

use std::io;
use std::os::fd::OwnedFd;

use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};

const HEADER: usize = 16;
const NESTED_AND_BYTE_ORDER_BITS: u16 = 0xc000;

pub struct Netlink(OwnedFd);

/// A fixed head, and then attributes.
#[derive(Default)]
pub struct Body(pub Vec<u8>);

impl Body {
    /// A head of 32-bit fields.
    pub fn of(fields: &[u32]) -> Self {
        Self(
            fields
                .iter()
                .flat_map(|field| field.to_ne_bytes())
                .collect(),
        )
    }

    /// struct ifinfomsg, for bringing the link up if `up` says so.
    pub fn of_link(index: u32, up: bool) -> Self {
        Self::of(&[0, index, up.into(), up.into()])
    }

    pub fn with(mut self, kind: u16, value: impl AsRef<[u8]>) -> Self {
        let length = u16::try_from(4 + value.as_ref().len()).unwrap_or(u16::MAX);
        self.0.extend(
            length
                .to_ne_bytes()
                .into_iter()
                .chain(kind.to_ne_bytes())
                .chain(value.as_ref().iter().copied()),
        );
        self.0.resize(self.0.len().next_multiple_of(4), 0);
        self
    }

    pub fn with_text(self, kind: u16, text: &str) -> Self {
        self.with(kind, format!("{text}\0"))
    }
}

impl AsRef<[u8]> for Body {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

/// Each with its kind.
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

pub fn number_at(bytes: &[u8], offset: usize) -> Option<u32> {
    Some(u32::from_ne_bytes(*bytes.get(offset..)?.first_chunk()?))
}

pub struct Link {
    pub index: u32,
    pub name: String,
    /// Such as `veth`. Empty for hardware.
    pub kind: String,
    pub mac: Vec<u8>,
    pub mtu: u32,
    /// The index of a veth's other end, in that end's namespace.
    pub peer: Option<u32>,
    flags: u32,
}

impl Link {
    pub fn has(&self, flag: libc::c_int) -> bool {
        self.flags & flag.unsigned_abs() != 0
    }
}

impl Netlink {
    /// In the calling thread's network namespace.
    pub fn open() -> io::Result<Self> {
        Ok(Self(rustix::net::socket_with(
            AddressFamily::NETLINK,
            SocketType::RAW,
            SocketFlags::CLOEXEC,
            None,
        )?))
    }

    pub fn change(&self, kind: u16, body: impl AsRef<[u8]>) -> io::Result<()> {
        self.call(kind, libc::NLM_F_ACK, body.as_ref()).map(drop)
    }

    pub fn create(&self, kind: u16, body: impl AsRef<[u8]>) -> io::Result<()> {
        self.call(kind, libc::NLM_F_ACK | libc::NLM_F_CREATE, body.as_ref())
            .map(drop)
    }

    /// The bodies of all objects of a kind, in every address family.
    pub fn dump(&self, kind: u16) -> io::Result<Vec<Vec<u8>>> {
        self.call(kind, libc::NLM_F_DUMP, &[0; 16])
    }

    pub fn links(&self) -> io::Result<Vec<Link>> {
        let parse = |body: &Vec<u8>| {
            let find = |within, wanted| {
                attributes(within)
                    .find(|(kind, _)| *kind == wanted)
                    .map(|(_, value)| value)
                    .unwrap_or_default()
            };
            let text = |bytes| {
                String::from_utf8_lossy(bytes)
                    .trim_end_matches('\0')
                    .to_owned()
            };
            let rest = body.get(16..)?;
            Some(Link {
                index: number_at(body, 4)?,
                flags: number_at(body, 8)?,
                name: text(find(rest, libc::IFLA_IFNAME)),
                kind: text(find(find(rest, libc::IFLA_LINKINFO), libc::IFLA_INFO_KIND)),
                peer: number_at(find(rest, libc::IFLA_LINK), 0),
                mac: find(rest, libc::IFLA_ADDRESS).into(),
                mtu: number_at(find(rest, libc::IFLA_MTU), 0)?,
            })
        };
        Ok(self
            .dump(libc::RTM_GETLINK)?
            .iter()
            .filter_map(parse)
            .collect())
    }

    /// Sends all that arrives on the link `from` out of the link `to`.
    pub fn redirect(&self, from: u32, to: u32) -> io::Result<()> {
        const INGRESS: u32 = 0xffff_0000;
        const PARENT_OF_INGRESS: u32 = 0xffff_fff1;
        const STOLEN: u32 = 4;
        const EGRESS_REDIRECT: u32 = 1;
        self.create(
            libc::RTM_NEWQDISC,
            Body::of(&[0, from, INGRESS, PARENT_OF_INGRESS, 0])
                .with_text(libc::TCA_KIND, "ingress"),
        )?;
        // The attributes are numbered within their kinds: mirred's parameters, an action's name and options, and u32's
        // selector and actions. The selector is final, with one key that matches anything.
        let mirred = Body::default().with(2, Body::of(&[0, 0, STOLEN, 0, 0, EGRESS_REDIRECT, to]));
        let action =
            Body::default().with(1, Body::default().with_text(1, "mirred").with(2, mirred));
        let selector = [&[1, 0, 1][..], &[0; 13 + 16]].concat();
        let every_protocol = u32::from(3_u16.to_be());
        let filter = Body::of(&[0, from, 0, INGRESS, 1 << 16 | every_protocol])
            .with_text(libc::TCA_KIND, "u32");
        self.create(
            libc::RTM_NEWTFILTER,
            filter.with(
                libc::TCA_OPTIONS,
                Body::default().with(5, selector).with(7, action),
            ),
        )
    }

    fn call(&self, kind: u16, flags: libc::c_int, body: &[u8]) -> io::Result<Vec<Vec<u8>>> {
        let length = u32::try_from(HEADER + body.len()).map_err(io::Error::other)?;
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
        let (mut bodies, mut buffer) = (Vec::new(), vec![0; 64 << 10]);
        loop {
            let (received, _) = rustix::net::recv(&self.0, &mut buffer, RecvFlags::empty())?;
            let mut rest = &buffer[..received];
            while let Some(length) = number_at(rest, 0).map(|length| length as usize) {
                let body = rest.get(HEADER..length).ok_or(io::ErrorKind::InvalidData)?;
                if matches!(
                    u16::from_ne_bytes([rest[4], rest[5]]).into(),
                    libc::NLMSG_DONE | libc::NLMSG_ERROR
                ) {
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
