//! Serves connections, bounded in number, size and time.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::convert::Infallible;
use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::task::{self, JoinHandle};
use tokio::time::{sleep, timeout};

use super::answer::{Port, answer};
use super::state::Shared;

pub(super) const HEALTH_CONNECTIONS: usize = 128;
pub(super) const CHECK_CONNECTIONS: usize = 256;
/// Each may hold a whole scrape in memory.
pub(super) const METRICS_CONNECTIONS: usize = 16;
pub(super) const PROBE_CONNECTIONS: usize = 16;

const LONGEST_REQUEST_HEAD: usize = 16 << 10;
const LONGEST_CONNECTION: Duration = Duration::from_secs(30);
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// The connections of one kind of port. When it is full the oldest is closed, so that clients that
/// dawdle cannot keep a health check out.
#[derive(Clone)]
pub(super) struct Pool {
    shared: Arc<Shared>,
    capacity: usize,
    open: Rc<RefCell<VecDeque<JoinHandle<()>>>>,
}

impl Pool {
    pub fn new(shared: &Arc<Shared>, capacity: usize) -> Self {
        Self { shared: shared.clone(), capacity, open: Rc::default() }
    }

    /// Takes what a listener's `accept` returned.
    pub async fn admit<S, A>(&self, accepted: io::Result<(S, A)>, port: Port)
    where
        S: AsyncRead + AsyncWrite + Unpin + 'static,
    {
        match accepted {
            Ok((stream, _)) => {
                self.add(task::spawn_local(serve(stream, self.shared.clone(), port)));
                // Lets the newcomer be answered, and the evicted one close, before the next.
                task::yield_now().await;
            }
            Err(error) => {
                tracing::debug!(%error, "cannot accept a connection");
                sleep(ACCEPT_PAUSE).await;
            }
        }
    }

    fn add(&self, connection: JoinHandle<()>) {
        let mut open = self.open.borrow_mut();
        open.retain(|connection| !connection.is_finished());
        open.push_back(connection);
        if open.len() > self.capacity
            && let Some(oldest) = open.pop_front()
        {
            oldest.abort();
        }
    }
}

async fn serve(stream: impl AsyncRead + AsyncWrite + Unpin, shared: Arc<Shared>, port: Port) {
    let service = service_fn(|request: http::Request<Incoming>| {
        let shared = shared.clone();
        async move { Ok::<_, Infallible>(answer(shared, port, request.uri().path()).await) }
    });
    // One request a connection: closing an idle one could cross a balancer's next check.
    let connection = http1::Builder::new()
        .keep_alive(false)
        .half_close(true)
        .title_case_headers(true)
        .max_buf_size(LONGEST_REQUEST_HEAD)
        .serve_connection(TokioIo::new(stream), service);
    if let Ok(Err(error)) = timeout(LONGEST_CONNECTION, connection).await {
        tracing::trace!(%error, "an HTTP connection failed");
    }
}
