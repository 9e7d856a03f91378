//! What a signal does: every request gets a 503 at once, and the process ends soon after.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;

use crate::Shared;
use crate::engine::Order;

/// How long a signal waits for the step under way. Replies reach their clients meanwhile.
const STEP_GRACE: Duration = Duration::from_millis(500);

#[derive(Clone, Default)]
pub struct Shutdown(watch::Sender<bool>);

impl Shutdown {
    pub async fn begun(self) {
        self.0.subscribe().wait_for(|begun| *begun).await.ok();
    }
}

/// Must be called on the runtime.
pub fn on_signals(shared: Arc<Shared>) -> io::Result<()> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    tokio::spawn(async move {
        tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} }
        shared.shutdown.0.send_replace(true);
        if let Some(service) = shared.service.get() {
            service.orders.send(Order::Stop).ok();
            tokio::time::sleep(STEP_GRACE).await;
        }
        std::process::exit(0)
    });
    Ok(())
}
