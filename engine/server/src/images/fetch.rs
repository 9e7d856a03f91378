//! Fetches an image's URL, for a server that was told that it may.
//!
//! A client must not reach, through the server, what only the server can. So each address is judged as the name is
//! resolved for the connection itself: that covers every redirect, and a name whose address changes between two lookups.

use std::io::{self, Read};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::time::Duration;

use ureq::config::Config;
use ureq::http::Uri;
use ureq::tls::{RootCerts, TlsConfig};
use ureq::unversioned::resolver::{DefaultResolver, ResolvedSocketAddrs, Resolver};
use ureq::unversioned::transport::{DefaultConnector, NextTimeout};

use super::Addresses;

/// For one image, with its redirects.
const TIMEOUT: Duration = Duration::from_secs(10);
const MAX_REDIRECTS: u32 = 5;
const USER_AGENT: &str = concat!("pronghorn/", env!("CARGO_PKG_VERSION"));
const NOT_PUBLIC: &str = "its address is not public, which needs --media-allow-private-urls";

/// Each network as its first address and the bits of its prefix.
const SPECIAL_V4: [(Ipv4Addr, u32); 14] = [
    (Ipv4Addr::new(0, 0, 0, 0), 8),       // this network
    (Ipv4Addr::new(10, 0, 0, 0), 8),      // private
    (Ipv4Addr::new(100, 64, 0, 0), 10),   // carriers' NAT
    (Ipv4Addr::new(127, 0, 0, 0), 8),     // loopback
    (Ipv4Addr::new(169, 254, 0, 0), 16),  // link-local
    (Ipv4Addr::new(172, 16, 0, 0), 12),   // private
    (Ipv4Addr::new(192, 0, 0, 0), 24),    // protocols
    (Ipv4Addr::new(192, 0, 2, 0), 24),    // documentation
    (Ipv4Addr::new(192, 88, 99, 0), 24),  // 6to4 relays
    (Ipv4Addr::new(192, 168, 0, 0), 16),  // private
    (Ipv4Addr::new(198, 18, 0, 0), 15),   // benchmarks
    (Ipv4Addr::new(198, 51, 100, 0), 24), // documentation
    (Ipv4Addr::new(203, 0, 113, 0), 24),  // documentation
    (Ipv4Addr::new(224, 0, 0, 0), 3),     // multicast, reserved and broadcast
];
const GLOBAL_V6: (Ipv6Addr, u32) = (Ipv6Addr::new(0x2000, 0, 0, 0, 0, 0, 0, 0), 3);
/// Within the global network.
const SPECIAL_V6: [(Ipv6Addr, u32); 4] = [
    (Ipv6Addr::new(0x2001, 0, 0, 0, 0, 0, 0, 0), 23), // protocols, such as Teredo
    (Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 0), 32), // documentation
    (Ipv6Addr::new(0x2002, 0, 0, 0, 0, 0, 0, 0), 16), // 6to4
    (Ipv6Addr::new(0x3fff, 0, 0, 0, 0, 0, 0, 0), 20), // documentation
];
/// Its last 32 bits are the IPv4 address that it leads to.
const NAT64: (Ipv6Addr, u32) = (Ipv6Addr::new(0x64, 0xff9b, 0, 0, 0, 0, 0, 0), 96);

fn is_public(address: IpAddr) -> bool {
    match address.to_canonical() {
        IpAddr::V4(address) => {
            let is_in = |(first, bits): (Ipv4Addr, u32)| (address.to_bits() ^ first.to_bits()).leading_zeros() >= bits;
            !SPECIAL_V4.into_iter().any(is_in)
        }
        IpAddr::V6(address) => {
            let is_in = |(first, bits): (Ipv6Addr, u32)| (address.to_bits() ^ first.to_bits()).leading_zeros() >= bits;
            if is_in(NAT64) {
                return is_public(Ipv4Addr::from_bits(address.to_bits() as u32).into());
            }
            is_in(GLOBAL_V6) && !SPECIAL_V6.into_iter().any(is_in)
        }
    }
}

/// Resolves only a name all of whose addresses are allowed.
#[derive(Debug)]
struct CheckedResolver {
    allows: fn(IpAddr) -> bool,
}

impl Resolver for CheckedResolver {
    fn resolve(&self, uri: &Uri, config: &Config, timeout: NextTimeout) -> Result<ResolvedSocketAddrs, ureq::Error> {
        let found = DefaultResolver::default().resolve(uri, config, timeout)?;
        if found.iter().all(|address| (self.allows)(address.ip())) {
            Ok(found)
        } else {
            Err(io::Error::new(io::ErrorKind::PermissionDenied, NOT_PUBLIC).into())
        }
    }
}

pub struct Fetcher(ureq::Agent);

impl Fetcher {
    pub fn new(addresses: Addresses) -> Self {
        Self::allowing(match addresses {
            Addresses::Public => is_public,
            Addresses::Any => |_| true,
        })
    }

    fn allowing(allows: fn(IpAddr) -> bool) -> Self {
        #[allow(deprecated)] // The other provider adds post-quantum key exchange, and minutes to the build.
        rustls::crypto::ring::default_provider().install_default().ok();
        let config = ureq::Agent::config_builder()
            .tls_config(TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build())
            // A proxy would resolve the name itself, unchecked.
            .proxy(None)
            .max_redirects(MAX_REDIRECTS)
            .user_agent(USER_AGENT)
            .build();
        Self(ureq::Agent::with_parts(config, DefaultConnector::default(), CheckedResolver { allows }))
    }

    /// The reply's body. Reading it counts towards the time too.
    pub fn get(&self, url: &str, time_left: Duration) -> Result<impl Read + use<>, ureq::Error> {
        let request = self.0.get(url).config().timeout_global(Some(time_left.min(TIMEOUT))).build();
        Ok(request.call()?.into_body().into_reader())
    }
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader, Write};
    use std::net::TcpListener;

    use super::*;

    #[test]
    fn only_addresses_of_the_internet_are_public() {
        let public = "1.2.3.4 100.63.255.255 100.128.0.0 172.15.255.255 172.32.0.0 223.255.255.255 2600::1 2001:200::1 \
            ::ffff:1.2.3.4 64:ff9b::1.2.3.4";
        let others = "0.0.0.0 10.1.2.3 100.64.0.1 127.9.9.9 169.254.0.1 172.31.255.255 192.168.1.1 198.19.0.1 224.0.0.1 \
            255.255.255.255 :: ::1 fd00::1 fe80::1 ff02::1 ::ffff:127.0.0.1 ::10.0.0.1 64:ff9b::10.0.0.1 2002:a00:1::1 \
            2001::1 2001:db8::1";
        for (addresses, expected) in [(public, true), (others, false)] {
            for address in addresses.split_whitespace() {
                assert_eq!(is_public(address.parse().unwrap()), expected, "{address}");
            }
        }
    }

    fn listen(address: &str) -> (TcpListener, String) {
        let listener = TcpListener::bind((address, 0)).unwrap();
        let url = format!("http://{}/", listener.local_addr().unwrap());
        (listener, url)
    }

    /// `reply` starts at its status.
    fn answer(listener: TcpListener, reply: String) {
        std::thread::spawn(move || {
            for mut connection in listener.incoming().flatten() {
                BufReader::new(&connection).lines().map(Result::unwrap).find(String::is_empty);
                write!(connection, "HTTP/1.1 {reply}").unwrap();
            }
        });
    }

    #[test]
    fn a_redirect_is_followed_only_to_an_address_that_is_allowed() {
        let ((front, front_url), (back, back_url)) = (listen("127.0.0.1"), listen("127.0.0.2"));
        answer(front, format!("302 Found\r\nLocation: {back_url}\r\nConnection: close\r\nContent-Length: 0\r\n\r\n"));
        let get = |fetcher: Fetcher| fetcher.get(&front_url, TIMEOUT).map(|body| io::read_to_string(body).unwrap());

        let refused = get(Fetcher::allowing(|address| address == Ipv4Addr::LOCALHOST)).unwrap_err();
        assert!(refused.to_string().contains(NOT_PUBLIC), "{refused}");
        back.set_nonblocking(true).unwrap();
        assert!(back.accept().is_err(), "the refused address was connected to");

        back.set_nonblocking(false).unwrap();
        answer(back, "200 OK\r\nConnection: close\r\nContent-Length: 2\r\n\r\nhi".into());
        assert_eq!(get(Fetcher::new(Addresses::Any)).unwrap(), "hi");
    }

    #[test]
    fn a_silent_server_is_given_up_on() {
        let (_silent, url) = listen("127.0.0.1");
        for time_left in [Duration::from_millis(20), Duration::ZERO] {
            assert!(matches!(Fetcher::new(Addresses::Any).get(&url, time_left).err(), Some(ureq::Error::Timeout(_))));
        }
    }
}
