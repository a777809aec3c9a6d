"""The API tokens that are limited to one team. The database holds only a hash of each."""

import secrets
from dataclasses import asdict, dataclass
from hashlib import sha256

from gpuplan.model.errors import InputError
from gpuplan.model.units import Instant
from gpuplan.storage.audit import add_audit_records, operator_record
from gpuplan.storage.database import writing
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
    _log(journal, token, "created", now)
    return token, secret


def list_tokens(journal: Journal) -> list[TeamToken]:
    return sorted(_in_force(journal).values(), key=lambda token: (token.team, token.created))


def find_token(journal: Journal, secret: str) -> TeamToken | None:
    return _in_force(journal).get(_digest(secret))


def revoke_token(journal: Journal, id_or_secret: str, now: Instant) -> TeamToken:
    for digest, token in _in_force(journal).items():
        if id_or_secret == token.id or _digest(id_or_secret) == digest:
            journal.update(DOCUMENT, {digest: None})
            _log(journal, token, "revoked", now)
            return token
    raise InputError("No such token is in force. `gpuplan token list` shows their ids.")


def _log(journal: Journal, token: TeamToken, change: str, now: Instant) -> None:
    # An id alone may be all digits, and would then be taken for a job's.
    record = operator_record(now, "token", f"token {token.id}", f"It was {change}, for team {token.team}.")
    with writing(journal.engine) as connection:
        add_audit_records(connection, [record])


def _in_force(journal: Journal) -> dict[str, TeamToken]:
    return {digest: TeamToken(**kept) for digest, kept in (journal.get(DOCUMENT) or {}).items() if kept}


def _digest(secret: str) -> str:
    # The secret is 256 random bits, so it needs no salt and no slow hash.
    return sha256(secret.encode(errors="replace")).hexdigest()
