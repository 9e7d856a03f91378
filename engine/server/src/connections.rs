//! Takes connections, as many as there are file descriptors for, and drops those whose clients have stalled.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::io::AsyncWriteExt;
use tokio::sync::{Semaphore, watch};
use tokio::time::{Instant, sleep, timeout};
use tokio_io_timeout::TimeoutWriter;
use tokio_rustls::TlsAcceptor;

use crate::error::{ApiError, Style};
use crate::listen::{Listener, Socket};

const MAX_CONNECTIONS: usize = 8192;
/// For the model's files, the runtime's own, and clients that are being turned away.
const SPARE_DESCRIPTORS: usize = 40;
const MAX_TURNED_AWAY: usize = 8;
/// Of a request's line and headers. It is also the most that a connection buffers.
const MAX_HEAD_BYTES: usize = 64 << 10;
const HANDSHAKE_TIME: Duration = Duration::from_secs(10);
/// A connection is not idle before its first request has had this long to arrive.
const FIRST_REQUEST_TIME: Duration = Duration::from_millis(200);
/// How long a client waits for idle connections to close.
const ROOM_TIME: Duration = Duration::from_secs(2);
/// Closing a socket that has unread bytes would discard the reply, so they are read for this long.
const LINGER_TIME: Duration = Duration::from_millis(50);

pub struct Connections {
    router: Router,
    tls: Option<TlsAcceptor>,
    /// A client has this long to send each request's headers, and to read on once its reply has backed up. The time
    /// that it waits for the engine does not count.
    patience: Duration,
    most: usize,
    room: Arc<Semaphore>,
    turning_away: Arc<Semaphore>,
    /// How many clients wait for room. While any does, each connection closes as soon as it has no request under way.
    /// It is a state and not an event, which a connection whose task has not begun would miss.
    waiting: watch::Sender<usize>,
}

impl Connections {
    /// Raises the process's limit on file descriptors, as far as it may and needs to.
    pub fn new(router: Router, tls: Option<TlsAcceptor>, patience: Duration) -> Arc<Self> {
        let wanted = (MAX_CONNECTIONS + SPARE_DESCRIPTORS) as u64;
        let limit = getrlimit(Resource::Nofile);
        if limit.current.is_some_and(|current| current < wanted) {
            let current = Some(limit.maximum.unwrap_or(wanted).min(wanted));
            setrlimit(Resource::Nofile, Rlimit { current, ..limit }).ok();
        }
        let descriptors = getrlimit(Resource::Nofile).current.unwrap_or(wanted).min(wanted) as usize;
        let most = descriptors.saturating_sub(SPARE_DESCRIPTORS).max(1);
        let (room, turning_away) = (Semaphore::new(most).into(), Semaphore::new(MAX_TURNED_AWAY).into());
        Self { router, tls, patience, most, room, turning_away, waiting: watch::Sender::new(0) }.into()
    }

    pub async fn accept_from(self: Arc<Self>, mut listener: Listener) {
        // After one client has waited in vain, those queued behind it do not each wait too.
        let mut waits_from = Instant::now();
        loop {
            let socket = listener.accept().await;
            let mut place = self.room.clone().try_acquire_owned().ok();
            if place.is_none() && Instant::now() >= waits_from {
                self.waiting.send_modify(|clients| *clients += 1);
                place = timeout(ROOM_TIME, self.room.clone().acquire_owned()).await.ok().and_then(Result::ok);
                self.waiting.send_modify(|clients| *clients -= 1);
                if place.is_none() {
                    tracing::warn!("all {} connections are busy, so new ones get a 503", self.most);
                    waits_from = Instant::now() + 2 * ROOM_TIME;
                }
            }
            let this = self.clone();
            if let Some(place) = place {
                tokio::spawn(async move { (this.serve(socket).await, place).0 });
            } else if let Ok(place) = self.turning_away.clone().acquire_owned().await {
                tokio::spawn(async move { (timeout(LINGER_TIME, this.turn_away(socket)).await, place).0 });
            }
        }
    }

    async fn secure(&self, socket: Box<dyn Socket>) -> Option<Box<dyn Socket>> {
        let Some(tls) = &self.tls else { return Some(socket) };
        Some(Box::new(timeout(HANDSHAKE_TIME, tls.accept(socket)).await.ok()?.ok()?))
    }

    async fn serve(&self, socket: Box<dyn Socket>) -> Option<()> {
        let crowded = async {
            sleep(FIRST_REQUEST_TIME).await;
            self.waiting.subscribe().wait_for(|&clients| clients > 0).await.ok();
        };
        let mut socket = TimeoutWriter::new(self.secure(socket).await?);
        socket.set_timeout(Some(self.patience));
        let mut protocol = http1::Builder::new();
        protocol.timer(TokioTimer::new()).header_read_timeout(self.patience).max_buf_size(MAX_HEAD_BYTES);
        // As llama-server writes them, for clients that look a header up by its exact spelling.
        protocol.title_case_headers(true);
        let service = TowerToHyperService::new(self.router.clone());
        let mut connection = pin!(protocol.serve_connection(TokioIo::new(Box::pin(socket)), service));
        tokio::select! {
            biased;
            ended = &mut connection => return ended.ok(),
            () = crowded => connection.as_mut().graceful_shutdown(),
        }
        connection.await.ok()
    }

    async fn turn_away(&self, socket: Box<dyn Socket>) -> Option<()> {
        let error = ApiError::unavailable(format!("all {} connections are busy; try again shortly", self.most));
        let body = error.body(Style::Plain).to_string();
        let head = "HTTP/1.1 503 Service Unavailable\r\nconnection: close\r\ncontent-type: application/json";
        let mut socket = self.secure(socket).await?;
        socket.write_all(format!("{head}\r\ncontent-length: {}\r\n\r\n{body}", body.len()).as_bytes()).await.ok()?;
        socket.shutdown().await.ok()?;
        tokio::io::copy(&mut socket, &mut tokio::io::sink()).await.ok().map(drop)
    }
}
