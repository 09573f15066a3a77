//! Connects handlers to axum, and holds the checks that every request passes.

use std::sync::Arc;

use axum::{
    Extension, Json, Router,
    body::Bytes,
    extract::{DefaultBodyLimit, FromRequest, Request as HttpRequest, State},
    http::{HeaderValue, Uri},
    middleware::{self, Next},
    response::{IntoResponse, Response},
    routing::post,
};
use schedhost_api::{ApiError, ErrorCode, Request, VERSION, VERSION_HEADER};
use serde::de::DeserializeOwned;
use tracing::Instrument;

use crate::{
    caller::Caller,
    error::{Error, Result},
};

/// The limit on a body that is read into memory. It is above the limits on a run and on a plugin,
/// which have their own messages.
const MAX_BODY_BYTES: usize = 512 << 20;

/// Extracts a JSON body. Unlike axum's own extractor, it fails with an [`ApiError`].
pub(crate) struct JsonBody<T>(pub T);

impl<S: Send + Sync, T: DeserializeOwned> FromRequest<S> for JsonBody<T> {
    type Rejection = Error;

    async fn from_request(request: HttpRequest, state: &S) -> Result<Self> {
        let invalid = |why| ApiError::invalid(format!("the request is invalid: {why}"));
        let bytes = Bytes::from_request(request, state).await;
        let bytes = bytes.map_err(|rejection| invalid(rejection.body_text()))?;
        let Json(value) =
            Json::from_bytes(&bytes).map_err(|rejection| invalid(rejection.body_text()))?;
        Ok(Self(value))
    }
}

pub(crate) trait TypedRoutes<S> {
    /// Adds the route of the request type that `handler` takes.
    fn handle<R, F>(self, handler: fn(Arc<S>, R) -> F) -> Self
    where
        R: Request,
        F: Future<Output = Result<R::Response>> + Send + 'static;
}

impl<S: Send + Sync + 'static> TypedRoutes<S> for Router<Arc<S>> {
    fn handle<R, F>(self, handler: fn(Arc<S>, R) -> F) -> Self
    where
        R: Request,
        F: Future<Output = Result<R::Response>> + Send + 'static,
    {
        let respond = async move |State(state), JsonBody(request)| -> Result<Json<R::Response>> {
            // In a task of its own, a handler is not cut off halfway when its client disconnects,
            // and its panic becomes a response.
            let task = tokio::spawn(handler(state, request).in_current_span());
            task.await?.map(Json)
        };
        self.route(R::PATH, post(respond))
    }
}

/// Puts the checks of the caller and of the version in front of all of a router's routes.
pub(crate) fn with_checks(router: Router) -> Router {
    router
        .fallback(unknown_route)
        .layer(DefaultBodyLimit::max(MAX_BODY_BYTES))
        .layer(middleware::from_fn(check_and_run))
}

async fn unknown_route(uri: Uri) -> Error {
    ApiError::not_found(format!("the scheduler has no route {}", uri.path())).into()
}

async fn check_and_run(
    Extension(caller): Extension<Caller>,
    request: HttpRequest,
    next: Next,
) -> Response {
    let span = tracing::debug_span!("request", path = request.uri().path(), uid = caller.uid);
    let respond = async {
        let mut response = match check(caller, &request) {
            Ok(()) => next.run(request).await,
            Err(error) => Error(error).into_response(),
        };
        tracing::debug!(status = response.status().as_u16(), "answered");
        response.headers_mut().insert(VERSION_HEADER, HeaderValue::from_static(VERSION));
        response
    };
    respond.instrument(span).await
}

fn check(caller: Caller, request: &HttpRequest) -> std::result::Result<(), ApiError> {
    caller.authorize(Caller::of_this_process())?;
    match request.headers().get(VERSION_HEADER) {
        Some(version) if version != VERSION => {
            let message = format!("the scheduler is version {VERSION}, and the client {version:?}");
            Err(ApiError::new(ErrorCode::VersionMismatch, message))
        }
        _ => Ok(()),
    }
}
