"""vast.ai's ways of saying no."""

from __future__ import annotations

from ..web import Reply

TOO_FREQUENT = "API requests too frequent"


def error(status: int, code: str, text: str, **more: object) -> Reply:
    return Reply(status, {"success": False, "error": code, "msg": text, **more})


def invalid(text: str) -> Reply:
    return error(400, "invalid_args", text)


def offer_gone(offer: int) -> Reply:
    text = f"error 404/3603: no_such_ask Instance type by id {offer} is not available."
    return error(404, "invalid_args", text, ask_id=offer)


def too_frequent(style: str, threshold: float) -> Reply:
    if style == "text":
        return Reply(429, TOO_FREQUENT)
    if style == "detail":
        return Reply(429, {"detail": f"{TOO_FREQUENT} endpoint threshold={threshold}"})
    return error(429, "rate_limit_exceeded", TOO_FREQUENT)


def search_quota(now: float) -> Reply:
    reply = error(429, "search_quota_exceeded", "Daily search quota exceeded.")
    reply.headers["X-RateLimit-Reset"] = str(int(now // 86400 + 1) * 86400)
    return reply


NAMED = {
    "bad_key": error(401, "auth_error", "Invalid user key"),
    "bad_key_404": error(404, "auth_error", "Invalid user key"),
    "session_expired": error(404, "auth_error", "Session expired. Please log in again."),
    "no_permission": error(401, "auth_error", "This key lacks the permission for this call."),
    "no_credit": Reply(
        400,
        {"error": "insufficient_credit", "msg": "Your account lacks credit; see the billing page."},
    ),
    "offer_gone": offer_gone(0),
    "cannot_start": error(410, "no_such_ask", "error 410/3907: no_such_ask Cannot start now."),
    "unavailable": error(200, "resources_unavailable", "Required resources are unavailable."),
    "invalid_args": invalid("Invalid arguments."),
    "invalid_price": error(400, "invalid_price", "The price must be from 0.001 to 128."),
    "invalid_token": error(400, "invalid_token", "Invalid pagination token."),
    "deprecated": error(410, "deprecated_endpoint", "Use /api/v1/instances/ instead."),
    "no_such_instance": error(200, "no_such_instance", "No such instance."),
    "not_found": error(404, "not_found", "Instance not found."),
    "bare_404": Reply(404, "Not Found"),
    "unsuccessful": Reply(200, {"success": False}),
    "message_only": Reply(400, {"message": "The request was refused."}),
    "rate_limit": too_frequent("json", 1.0),
    "rate_limit_text": too_frequent("text", 1.0),
    "rate_limit_detail": too_frequent("detail", 1.0),
    "server_error": error(500, "server_error", "Something went wrong."),
    "bad_gateway": Reply(502, "<h1>502 Bad Gateway</h1>", {"Content-Type": "text/html"}),
    "not_json": Reply(200, "<h1>Down for maintenance</h1>", {"Content-Type": "text/html"}),
}
