"""The API tokens that are limited to one team. The database holds only a hash of each."""

import secrets
from dataclasses import asdict, dataclass
from hashlib import sha256

from gpuplan.model.errors import InputError
from gpuplan.model.units import Instant
from gpuplan.storage.journal import Journal

DOCUMENT = "team tokens"
ID_LENGTH = 8


@dataclass(frozen=True, slots=True)
class TeamToken:
    """What is known of a token. Its `id` is the start of its hash, and is no secret."""

    id: str
    team: str
    created: Instant


def create_token(journal: Journal, team: str, prefix: str, now: Instant) -> tuple[TeamToken, str]:
    """Store a new token. Returns it with its secret, which cannot be recovered later."""
    secret = prefix + secrets.token_hex(32)
    token = TeamToken(_digest(secret)[:ID_LENGTH], team, now)
    journal.update(DOCUMENT, {_digest(secret): asdict(token)})
    return token, secret


def list_tokens(journal: Journal) -> list[TeamToken]:
    return sorted(_in_force(journal).values(), key=lambda token: (token.team, token.created))


def find_token(journal: Journal, secret: str) -> TeamToken | None:
    return _in_force(journal).get(_digest(secret))


def revoke_token(journal: Journal, id_or_secret: str) -> TeamToken:
    for digest, token in _in_force(journal).items():
        if id_or_secret == token.id or _digest(id_or_secret) == digest:
            journal.update(DOCUMENT, {digest: None})
            return token
    raise InputError("No such token is in force. `gpuplan token list` shows their ids.")


def _in_force(journal: Journal) -> dict[str, TeamToken]:
    return {digest: TeamToken(**kept) for digest, kept in (journal.get(DOCUMENT) or {}).items() if kept}


def _digest(secret: str) -> str:
    # The secret is 256 random bits, so it needs no salt and no slow hash.
    return sha256(secret.encode(errors="replace")).hexdigest()
