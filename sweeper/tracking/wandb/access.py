"""Finds out whether, and as whom, the W&B server can be reached."""

import contextlib
import os
import re
import ssl
from dataclasses import dataclass
from pathlib import Path

import httpx

from sweeper.protocol.folders import write_atomically
from sweeper.spec.settings import Wandb
from sweeper.tracking.wandb import compat
from sweeper.tracking.wandb.files import Destination

_BUNDLES = ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")
_CERTIFICATE = re.compile(r"-----BEGIN CERTIFICATE-----[A-Za-z0-9+/=\s]+-----END CERTIFICATE-----")


@dataclass(frozen=True)
class Offline:
    """Says why nothing is uploaded."""

    reason: str
    is_fault: bool  # whether the user expects uploads all the same


@dataclass(frozen=True)
class Switch:
    """Stands for one of W&B's own switches that is set to send nothing."""

    disabled: bool  # otherwise it is offline
    reason: str


def read_switch(project_folder: Path) -> Switch | None:
    """Returns the switch that is set, if any is.

    As in W&B's client, the variable overrules the files. Of the folders' files, the most private one holds.
    """
    reasons = {}  # by mode
    if variable := os.environ.get("WANDB_MODE"):
        reasons[variable] = "WANDB_MODE says so; unset it to upload"
    else:
        for folder in (project_folder, Path.cwd(), Path(compat.settings().root_dir)):  # the last is $WANDB_DIR, if set
            if saved := compat.mode_saved_for(folder):
                reasons[saved] = f"its settings file says so; wandb online in {folder} undoes that"
    for mode in ("disabled", "offline", "dryrun"):
        if mode in reasons:
            return Switch(disabled=mode == "disabled", reason=reasons[mode])
    return None


def why_offline(mode: str, switch: Switch | None, syncing: bool) -> Offline | None:
    """Returns None if runs can be uploaded. A sync overrules the spec's `mode`, but not W&B's switch."""
    if switch:
        return Offline(switch.reason, is_fault=False)
    if mode in ("offline", "disabled") and not syncing:
        return Offline("wandb.mode says so", is_fault=False)
    if not _has_key():
        return Offline("there is no API key; wandb login sets one", is_fault=mode == "online")
    return _why_unreachable()


def _has_key() -> bool:
    if os.environ.get("WANDB_API_KEY") or os.environ.get("WANDB_IDENTITY_TOKEN_FILE"):
        return True
    return compat.has_saved_key(compat.settings().base_url)


def _why_unreachable() -> Offline | None:
    settings = compat.settings()
    address = settings.base_url
    proxy = settings.https_proxy if address.startswith("https") else settings.http_proxy
    verify = False if settings.insecure_disable_ssl else _trust()
    try:
        if httpx.head(address, timeout=3, verify=verify, proxy=proxy).status_code < 500:
            return None
    except httpx.HTTPError as error:
        if "CERTIFICATE_VERIFY_FAILED" in str(error):
            fix = "set REQUESTS_CA_BUNDLE to the file of its authority"
            return Offline(f"the certificate of {address} is not trusted; {fix}", is_fault=True)
    return Offline(f"{address} does not answer", is_fault=True)


def destination(section: Wandb) -> Destination:
    settings = compat.settings()  # holds $WANDB_ENTITY and the settings files, as a run would read them
    return Destination(settings.base_url, section.entity or settings.entity or None, section.project)


def _certificates(*variables: str) -> list[str]:
    """Returns those in the files or folders that the variables name, without any private key that lies among them."""
    certificates: list[str] = []
    for variable in variables:
        for file in _files_named_by(variable):
            with contextlib.suppress(OSError):
                certificates += _CERTIFICATE.findall(file.read_text(errors="replace"))
    return list(dict.fromkeys(certificates))


def _files_named_by(variable: str) -> list[Path]:
    value = os.environ.get(variable)
    if not value:
        return []
    path = Path(value)
    if path.is_dir():
        return list(path.glob("*"))
    return [path]


def _trust() -> ssl.SSLContext:
    context = httpx.create_ssl_context(trust_env=False)
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # W&B's client is not that strict
    context.load_default_certs()  # the system's, or those of $SSL_CERT_FILE and $SSL_CERT_DIR
    for certificate in _certificates(*_BUNDLES):
        with contextlib.suppress(ssl.SSLError):
            context.load_verify_locations(cadata=certificate)
    return context


def pass_on_certificates(file: Path) -> None:
    """Makes W&B's uploader trust what this process trusts. Call it before the uploader starts.

    That is a Go program, which knows $SSL_CERT_FILE but not $REQUESTS_CA_BUNDLE.
    """
    if not set(_certificates(*_BUNDLES)) <= set(_certificates("SSL_CERT_FILE")):
        write_atomically(file, "\n".join([*_certificates("SSL_CERT_FILE", *_BUNDLES), ""]))
        os.environ["SSL_CERT_FILE"] = str(file.absolute())
