//! Takes connections, and drops those whose clients have stalled.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use axum::Router;
use axum::serve::Listener;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::net::{TcpListener, TcpSocket};
use tokio_io_timeout::TimeoutWriter;

/// With a long backlog, since a benchmark's clients all connect at once.
pub async fn listen(host: &str, port: u16) -> io::Result<TcpListener> {
    let addresses = tokio::net::lookup_host((host.trim_matches(['[', ']']), port)).await?;
    let address = addresses.min_by_key(SocketAddr::is_ipv6).ok_or(io::ErrorKind::AddrNotAvailable)?;
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(4096)
}

/// A client has `timeout` to send each request's headers, and to read on once its reply has backed up. The time that it
/// waits for the engine does not count.
pub async fn serve(mut listener: TcpListener, router: Router, timeout: Duration) {
    let mut protocol = http1::Builder::new();
    protocol.timer(TokioTimer::new()).header_read_timeout(timeout);
    loop {
        // Unlike the listener's own, this waits out errors such as a lack of file descriptors.
        let (stream, _) = Listener::accept(&mut listener).await;
        stream.set_nodelay(true).ok();
        let mut stream = TimeoutWriter::new(stream);
        stream.set_timeout(Some(timeout));
        tokio::spawn(
            protocol.serve_connection(TokioIo::new(Box::pin(stream)), TowerToHyperService::new(router.clone())),
        );
    }
}
