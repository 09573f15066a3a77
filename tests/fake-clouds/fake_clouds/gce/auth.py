"""Throwaway credentials, and the two token endpoints that check them."""

from __future__ import annotations

import base64
import json
import re
import secrets
import time
from pathlib import Path
from urllib.parse import parse_qsl

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import padding, rsa

from ..knobs import Knobs
from ..web import Json, Request
from .catalog import PROJECT
from .errors import NAMED, error, token_error

AUDIENCE = "https://oauth2.googleapis.com/token"
SCOPE_PREFIX = "https://www.googleapis.com/auth/"
SCOPES = {SCOPE_PREFIX + name for name in ("compute", "iam", "cloud-platform")}
IMPERSONATION_PATH = (
    f"/v1/projects/-/serviceAccounts/runner@{PROJECT}.iam.gserviceaccount.com:generateAccessToken"
)


class Auth:
    def __init__(self, root: Path, endpoint: str, knobs: Knobs) -> None:
        token_uri = f"{endpoint}/token"
        self._knobs = knobs
        self._issued: dict[str, float] = {}
        self._scopes: dict[str | None, set[str]] = {}
        key = rsa.generate_private_key(65537, 2048)
        self._public_key = key.public_key()
        pem = key.private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.PKCS8,
            serialization.NoEncryption(),
        )
        self._account = {
            "type": "service_account",
            "project_id": PROJECT,
            "private_key_id": secrets.token_hex(20),
            "private_key": pem.decode(),
            "client_email": f"tester@{PROJECT}.iam.gserviceaccount.com",
            "client_id": "100000000000000000001",
        }
        self._user = {
            "type": "authorized_user",
            "client_id": "fake-client",
            "client_secret": secrets.token_hex(12),
            "refresh_token": f"1//fake+{secrets.token_hex(20)}",
            "quota_project_id": PROJECT,
        }
        account, user = (it | {"token_uri": token_uri} for it in (self._account, self._user))
        impersonated: Json = {
            "type": "impersonated_service_account",
            "service_account_impersonation_url": endpoint + IMPERSONATION_PATH,
            "delegates": [],
            "source_credentials": {k: v for k, v in user.items() if k != "quota_project_id"},
        }
        self.files = {}
        for content in (account, user, impersonated):
            path = root / f"{content['type']}.json"
            path.write_text(json.dumps(content, indent=2))
            self.files[f"{content['type']}_file"] = str(path)
        self._audiences = (AUDIENCE, token_uri)

    @property
    def tokens(self) -> list[str]:
        return list(self._issued)

    def secrets(self) -> list[str]:
        key_line = self._account["private_key"].splitlines()[5]
        return [*self._issued, self._user["client_secret"], self._user["refresh_token"], key_line]

    def accepts(self, token: str | None) -> bool:
        return token in self._issued and (
            time.time() < self._issued[token] + self._knobs["token_lifetime"]
        )

    def allows(self, token: str | None, service: str) -> bool:
        return bool(self._scopes[token] & {SCOPE_PREFIX + service, f"{SCOPE_PREFIX}cloud-platform"})

    def grant(self, request: Request) -> Json:
        if request.headers.get_content_type() != "application/x-www-form-urlencoded":
            raise token_error("invalid_request", "The body must be a form.")
        form = dict(parse_qsl(request.raw.decode(errors="replace")))
        scopes = {f"{SCOPE_PREFIX}cloud-platform"}  # A user agreed to this one at the login.
        if form.get("grant_type") == "urn:ietf:params:oauth:grant-type:jwt-bearer":
            scopes = self._check_assertion(form.get("assertion", ""))
        elif form.get("grant_type") != "refresh_token":
            raise token_error("unsupported_grant_type", "Invalid grant_type.")
        elif any(form.get(name) != self._user[name] for name in ("client_id", "client_secret")):
            raise token_error("invalid_client", "Unauthorized", 401)
        elif form.get("refresh_token") != self._user["refresh_token"]:
            raise NAMED["invalid_grant"]
        lifetime = self._knobs["token_lifetime"]
        return {"access_token": self._issue(scopes), "expires_in": lifetime, "token_type": "Bearer"}

    def impersonate(self, request: Request) -> Json:
        """The IAM Credentials API's `generateAccessToken`."""
        if not self.accepts(request.bearer):
            raise NAMED["unauthenticated"]
        if not (self.allows(request.bearer, "iam") and self._knobs["may_impersonate"]):
            raise error(403, "forbidden", "Permission 'iam.serviceAccounts.getAccessToken' denied.")
        is_json = request.headers.get_content_type() == "application/json"
        body = json.loads(request.raw) if is_json else {}
        lifetime = re.fullmatch(r"(\d+)s", str(body.get("lifetime", "3600s")))
        if (
            body.keys() - {"delegates", "scope", "lifetime"}
            or not isinstance(body.get("scope"), list)
            or not isinstance(body.get("delegates") or [], list)
            or not (lifetime and int(lifetime[1]) <= 3600)
        ):
            raise error(400, "badRequest", "Request contains an invalid argument.")
        ends = time.gmtime(time.time() + min(int(lifetime[1]), self._knobs["token_lifetime"]))
        expiry = time.strftime("%Y-%m-%dT%H:%M:%SZ", ends)
        return {"accessToken": self._issue(set(body["scope"])), "expireTime": expiry}

    def _issue(self, scopes: set[str]) -> str:
        token = f"ya29.fake-{secrets.token_hex(20)}"
        self._issued[token] = time.time()
        self._scopes[token] = scopes
        return token

    def _check_assertion(self, assertion: str) -> set[str]:
        """Returns the scopes that it asks for."""
        try:
            parts = [base64.urlsafe_b64decode(f"{part}==") for part in assertion.split(".")]
            header, claims, signature = json.loads(parts[0]), json.loads(parts[1]), parts[2]
            signed = assertion.rpartition(".")[0].encode()
            self._public_key.verify(signature, signed, padding.PKCS1v15(), hashes.SHA256())
        except (IndexError, InvalidSignature, ValueError):
            raise token_error("invalid_grant", "Invalid JWT Signature.") from None
        key_id = self._account["private_key_id"]
        if header.get("alg") != "RS256" or header.get("kid", key_id) != key_id:
            raise token_error("invalid_grant", "Invalid JWT: wrong alg or kid.")
        if claims.get("iss") != self._account["client_email"]:
            raise token_error("invalid_grant", "Invalid grant: account not found")
        if claims.get("aud") not in self._audiences:
            raise token_error("invalid_grant", "Invalid JWT: Failed audience check.")
        now = time.time() + self._knobs["clock_skew"]
        issued, expires = claims.get("iat", 0), claims.get("exp", 0)
        if not issued - 300 <= now < expires <= issued + 3600:
            raise NAMED["clock_skew"]
        scopes = set(str(claims.get("scope")).split())
        if not SCOPES & scopes:
            raise token_error("invalid_scope", "Invalid OAuth scope or ID token audience provided.")
        return scopes
