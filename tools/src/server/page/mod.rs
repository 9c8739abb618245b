//! The chat page, whose files are built into the binary.

use axum::{
    Router,
    http::header::{CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, REFERRER_POLICY, X_CONTENT_TYPE_OPTIONS},
    routing::get,
};

const SCRIPT: &str = "text/javascript; charset=utf-8";
/// Each one's path, type and content.
const FILES: [(&str, &str, &str); 8] = [
    ("/", "text/html; charset=utf-8", include_str!("index.html")),
    ("/page/style.css", "text/css; charset=utf-8", include_str!("style.css")),
    ("/page/api.js", SCRIPT, include_str!("api.js")),
    ("/page/attachments.js", SCRIPT, include_str!("attachments.js")),
    ("/page/chat.js", SCRIPT, include_str!("chat.js")),
    ("/page/dom.js", SCRIPT, include_str!("dom.js")),
    ("/page/markdown.js", SCRIPT, include_str!("markdown.js")),
    ("/page/panel.js", SCRIPT, include_str!("panel.js")),
];
/// Whatever a model writes, the browser runs and fetches nothing but these files.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; \
    base-uri 'none'; form-action 'none'; frame-ancestors 'none'";

pub fn has(path: &str) -> bool {
    FILES.iter().any(|&(own, ..)| own == path)
}

pub fn routes<S: Clone + Send + Sync + 'static>() -> Router<S> {
    let mut router = Router::new();
    for (path, kind, content) in FILES {
        let headers = [
            (CONTENT_TYPE, kind),
            (CONTENT_SECURITY_POLICY, POLICY),
            (X_CONTENT_TYPE_OPTIONS, "nosniff"),
            (REFERRER_POLICY, "same-origin"),
            (CACHE_CONTROL, "no-cache"),
        ];
        router = router.route(path, get((headers, content)));
    }
    router
}
