"""Google's three ways of saying no: from the API, in an operation, and from the token endpoint."""

from __future__ import annotations

from http import HTTPStatus

from ..web import Json, Reply


def error(status: int, reason: str, message: str) -> Reply:
    detail = {"domain": "global", "reason": reason, "message": message}
    return Reply(status, {"error": {"code": status, "message": message, "errors": [detail]}})


def not_found(resource: str) -> Reply:
    return error(404, "notFound", f"The resource '{resource}' was not found")


def not_ready(resource: str) -> Reply:
    return error(400, "resourceNotReady", f"The resource '{resource}' is not ready")


def already_exists(resource: str) -> Reply:
    return error(409, "alreadyExists", f"The resource '{resource}' already exists")


def no_machine_type(name: str, zone: str) -> Reply:
    text = f"Machine type with name '{name}' does not exist in zone '{zone}'."
    return error(400, "invalid", f"Invalid value for field 'resource.machineType'. {text}")


def token_error(code: str, description: str, status: int = 400, **more: str) -> Reply:
    return Reply(status, {"error": code, "error_description": description, **more})


class Invalid(Exception):
    """A request that no careful client sends."""


def operation_error(name: str, zone: str) -> Json:
    """The fields that mark an operation as failed."""
    status, code, message = IN_OPERATIONS[name]
    region = zone.rpartition("-")[0]
    entry: Json = {"code": code, "message": message.format(zone=zone, region=region)}
    if code.endswith("WITH_DETAILS"):
        cause = "configuration" if name == "stockout_configuration" else "resource"
        facts = {"zone": zone, "zonesAvailable": ""}
        info = {"domain": "compute.googleapis.com", "reason": f"{cause}_availability"}
        entry["errorDetails"] = [{"errorInfo": info | {"metadatas": facts}}]
    if name == "quota_region":
        quota = {"metricName": "compute.googleapis.com/gpus", "limitName": "GPUS-per-region"}
        entry["errorDetails"] = [
            {"quotaInfo": quota | {"limit": 0, "dimensions": {"region": region}}}
        ]
    return {
        "httpErrorStatusCode": status,
        "httpErrorMessage": HTTPStatus(status).phrase.upper(),
        "error": {"errors": [entry]},
    }


SOLD_OUT = "The zone '{zone}' does not have enough resources available to fulfill the request."
GLOBAL_QUOTA = "Quota 'GPUS_ALL_REGIONS' exceeded.  Limit: 0.0 globally."
RATE = "Quota exceeded for quota metric 'Queries' and limit 'Queries per minute'."
IN_OPERATIONS = {
    "stockout": (503, "ZONE_RESOURCE_POOL_EXHAUSTED", SOLD_OUT),
    "stockout_details": (503, "ZONE_RESOURCE_POOL_EXHAUSTED_WITH_DETAILS", SOLD_OUT),
    "stockout_configuration": (503, "ZONE_RESOURCE_POOL_EXHAUSTED_WITH_DETAILS", SOLD_OUT),
    "stockout_pool": (503, "POOL_CAPACITY_INSUFFICIENT", SOLD_OUT),
    "stockout_region": (503, "REGION_RESOURCE_POOL_EXHAUSTED_WITH_DETAILS", "{region} is full."),
    "quota_region": (
        403,
        "QUOTA_EXCEEDED",
        "Quota 'NVIDIA_GPUS' exceeded.  Limit: 0.0 in region {region}.",
    ),
    "quota_global": (403, "QUOTA_EXCEEDED", GLOBAL_QUOTA),
    "preempted": (400, "UNSUPPORTED_OPERATION", "The instance was preempted while starting."),
    "vanished": (404, "RESOURCE_NOT_FOUND", "The instance was not found."),
    "not_ready": (400, "RESOURCE_NOT_READY", "The instance is not ready."),
    "operation_rate": (403, "RESOURCE_OPERATION_RATE_EXCEEDED", "Operation rate exceeded."),
    "conflict": (409, "CONFLICT", "The instance was deleted while it was being created."),
    "internal": (503, "INTERNAL_ERROR", "Internal error. Please try again."),
}
SKEW = "Invalid JWT: Token must be a short-lived token (60 minutes). Check your iat and exp values."
NAMED = {
    "unauthenticated": error(401, "authError", "Invalid Credentials"),
    "rate_limit": error(403, "rateLimitExceeded", RATE),
    "user_rate_limit": error(403, "userRateLimitExceeded", RATE),
    "rate_limit_429": Reply(
        429, {"error": {"code": 429, "message": RATE, "status": "RESOURCE_EXHAUSTED"}}
    ),
    "no_permission": error(403, "forbidden", "Required 'compute.instances.create' permission"),
    "api_disabled": error(403, "accessNotConfigured", "Compute Engine API is disabled."),
    "no_billing": error(403, "accessNotConfigured", "This method requires billing to be enabled."),
    "forbidden_zone": error(403, "forbidden", "Permission denied on this location."),
    "quota": error(403, "quotaExceeded", GLOBAL_QUOTA),
    "no_capacity": error(503, "insufficientCapacity", SOLD_OUT.format(zone="us-central1-a")),
    "no_machine_type": no_machine_type("g2-standard-4", "us-central1-a"),
    "no_image": not_found("projects/debian-cloud/global/images/family/debian-9"),
    "not_found": not_found("instance"),
    "not_ready": not_ready("instance"),
    "already_exists": already_exists("instance"),
    "server_error": error(500, "internalError", "Internal error."),
    "unavailable": error(503, "backendError", "The service is currently unavailable."),
    "bad_gateway": Reply(502, "<h1>502 Bad Gateway</h1>", {"Content-Type": "text/html"}),
    "not_json": Reply(200, "<h1>Down for maintenance</h1>", {"Content-Type": "text/html"}),
    "invalid_grant": token_error("invalid_grant", "Token has been expired or revoked."),
    "clock_skew": token_error("invalid_grant", SKEW),
    "invalid_rapt": token_error("invalid_grant", "reauth error", error_subtype="invalid_rapt"),
    "rapt_required": token_error("invalid_grant", "reauth error", error_subtype="rapt_required"),
    "token_unavailable": token_error("temporarily_unavailable", "Try again.", 503),
    "token_internal": token_error("internal_failure", "Try again."),
}
