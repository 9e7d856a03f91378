//! The sockets that the server listens on, and its certificate.

use std::io;
use std::net::SocketAddr;
use std::os::unix::fs::FileTypeExt;
use std::path::Path;
use std::sync::Arc;

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpSocket, UnixListener, UnixStream};
use tokio_rustls::TlsAcceptor;

use crate::HttpSettings;

/// Long, since a benchmark's clients all connect at once.
const BACKLOG: u32 = 4096;

pub trait Socket: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Socket for T {}

pub enum Listener {
    Tcp(TcpListener),
    Unix(UnixListener),
}

/// One for each host. They all have the port that the first one gets.
pub async fn listen(http: &HttpSettings) -> io::Result<Vec<Listener>> {
    let mut listeners = Vec::new();
    for host in http.host.split(',').map(str::trim) {
        let port = listeners.iter().find_map(Listener::address).map_or(http.port, |address| address.port());
        listeners.push(if host.ends_with(".sock") {
            on_path(host.as_ref()).await?
        } else {
            on_port(host, port, http.shares_port).await?
        });
    }
    Ok(listeners)
}

async fn on_port(host: &str, port: u16, is_shared: bool) -> io::Result<Listener> {
    let addresses = tokio::net::lookup_host((host.trim_matches(['[', ']']), port)).await?;
    let address = addresses.min_by_key(SocketAddr::is_ipv6).ok_or(io::ErrorKind::AddrNotAvailable)?;
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.set_reuseport(is_shared)?;
    socket.bind(address)?;
    socket.listen(BACKLOG).map(Listener::Tcp)
}

/// Takes the place of a socket that an earlier server left behind.
async fn on_path(path: &Path) -> io::Result<Listener> {
    let is_socket = path.symlink_metadata().is_ok_and(|file| file.file_type().is_socket());
    let is_refused = |error: io::Error| error.kind() == io::ErrorKind::ConnectionRefused;
    if is_socket && UnixStream::connect(path).await.is_err_and(is_refused) {
        std::fs::remove_file(path)?;
    }
    UnixListener::bind(path).map(Listener::Unix)
}

impl Listener {
    pub fn address(&self) -> Option<SocketAddr> {
        match self {
            Self::Tcp(listener) => listener.local_addr().ok(),
            Self::Unix(_) => None,
        }
    }

    pub fn url(&self, http: &HttpSettings) -> io::Result<String> {
        let scheme = if http.tls.is_some() { "https" } else { "http" };
        Ok(match self {
            Self::Tcp(listener) => format!("{scheme}://{}", listener.local_addr()?),
            Self::Unix(listener) => {
                format!("unix://{}", listener.local_addr()?.as_pathname().unwrap_or("".as_ref()).display())
            }
        })
    }

    /// Unlike the listener's own, axum's `accept` waits out errors such as a lack of file descriptors.
    pub async fn accept(&mut self) -> Box<dyn Socket> {
        match self {
            Self::Tcp(listener) => {
                let (stream, _) = axum::serve::Listener::accept(listener).await;
                stream.set_nodelay(true).ok();
                Box::new(stream)
            }
            Self::Unix(listener) => Box::new(axum::serve::Listener::accept(listener).await.0),
        }
    }
}

/// Both files are PEM.
pub fn tls_acceptor(certificates: &Path, key: &Path) -> io::Result<TlsAcceptor> {
    let unreadable = |path: &Path, error| io::Error::other(format!("{}: {error}", path.display()));
    let chain = CertificateDer::pem_file_iter(certificates).and_then(Iterator::collect);
    let chain = chain.map_err(|error| unreadable(certificates, error))?;
    let secret = PrivateKeyDer::from_pem_file(key).map_err(|error| unreadable(key, error))?;
    #[allow(deprecated)] // The other provider adds post-quantum key exchange, and minutes to the build.
    let provider = rustls::crypto::ring::default_provider();
    let config = rustls::ServerConfig::builder_with_provider(provider.into())
        .with_safe_default_protocol_versions()
        .and_then(|builder| builder.with_no_client_auth().with_single_cert(chain, secret));
    let mismatch = |error| format!("{} and {} cannot be used: {error}", certificates.display(), key.display());
    Ok(Arc::new(config.map_err(|error| io::Error::other(mismatch(error)))?).into())
}
