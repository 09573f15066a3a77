"""Throwaway credentials, and the token endpoint that checks them."""

from __future__ import annotations

import base64
import json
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
from .errors import NAMED, token_error

AUDIENCE = "https://oauth2.googleapis.com/token"
SCOPES = {f"https://www.googleapis.com/auth/{name}" for name in ("compute", "cloud-platform")}


class Auth:
    def __init__(self, root: Path, token_uri: str, knobs: Knobs) -> None:
        self._knobs = knobs
        self._issued: dict[str, float] = {}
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
        self.files = {}
        for content in (self._account, self._user):
            path = root / f"{content['type']}.json"
            path.write_text(json.dumps(content | {"token_uri": token_uri}, indent=2))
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

    def grant(self, request: Request) -> Json:
        if request.headers.get_content_type() != "application/x-www-form-urlencoded":
            raise token_error("invalid_request", "The body must be a form.")
        form = dict(parse_qsl(request.raw.decode(errors="replace")))
        if form.get("grant_type") == "urn:ietf:params:oauth:grant-type:jwt-bearer":
            self._check_assertion(form.get("assertion", ""))
        elif form.get("grant_type") != "refresh_token":
            raise token_error("unsupported_grant_type", "Invalid grant_type.")
        elif any(form.get(name) != self._user[name] for name in ("client_id", "client_secret")):
            raise token_error("invalid_client", "Unauthorized", 401)
        elif form.get("refresh_token") != self._user["refresh_token"]:
            raise NAMED["invalid_grant"]
        token = f"ya29.fake-{secrets.token_hex(20)}"
        self._issued[token] = time.time()
        lifetime = self._knobs["token_lifetime"]
        return {"access_token": token, "expires_in": lifetime, "token_type": "Bearer"}

    def _check_assertion(self, assertion: str) -> None:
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
        if not SCOPES & set(str(claims.get("scope")).split()):
            raise token_error("invalid_scope", "Invalid OAuth scope or ID token audience provided.")
