"""Whether, and as whom, the W&B server can be reached."""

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
    reason: str
    is_fault: bool
    """Whether the user expects uploads all the same."""


@dataclass(frozen=True)
class Switch:
    """One of W&B's own switches that is set to send nothing."""

    disabled: bool
    """Otherwise offline."""
    reason: str


def own_switch(project_folder: Path) -> Switch | None:
    """As in W&B's client, the variable overrules the files. Of the folders' files, the most private one holds."""
    if variable := os.environ.get("WANDB_MODE"):
        reasons = {variable: "WANDB_MODE says so; unset it to upload"}
    else:
        folders = [project_folder, Path.cwd(), Path(compat.settings().root_dir)]  # the last is $WANDB_DIR, if set
        reasons = {
            compat.mode_saved_for(folder)
            or "online": f"its settings file says so; wandb online in {folder} undoes that"
            for folder in folders
        }
    for mode in ("disabled", "offline", "dryrun"):
        if mode in reasons:
            return Switch(disabled=mode == "disabled", reason=reasons[mode])
    return None


def why_offline(mode: str, switch: Switch | None, syncing: bool) -> Offline | None:
    """A sync is a request to send, which overrules the spec's `mode` but not W&B's switch."""
    if switch:
        return Offline(switch.reason, is_fault=False)
    if mode in ("offline", "disabled") and not syncing:
        return Offline("wandb.mode says so", is_fault=False)
    settings = compat.settings()
    address = settings.base_url
    if not (any(map(os.environ.get, ("WANDB_API_KEY", "WANDB_IDENTITY_TOKEN_FILE"))) or compat.has_saved_key(address)):
        return Offline("there is no API key; wandb login sets one", is_fault=mode == "online")
    proxy = settings.https_proxy if address.startswith("https") else settings.http_proxy
    try:
        verify = False if settings.insecure_disable_ssl else _trust()
        if httpx.head(address, timeout=3, verify=verify, proxy=proxy).status_code < 500:
            return None
    except httpx.HTTPError as error:
        if "CERTIFICATE_VERIFY_FAILED" in str(error):
            mend = "set REQUESTS_CA_BUNDLE to the file of its authority"
            return Offline(f"the certificate of {address} is not trusted; {mend}", is_fault=True)
    return Offline(f"{address} does not answer", is_fault=True)


def destination(section: Wandb) -> Destination:
    settings = compat.settings()  # holds $WANDB_ENTITY and the settings files, as a run would read them
    return Destination(settings.base_url, section.entity or settings.entity or None, section.project)


def _certificates(*variables: str) -> list[str]:
    """Those in the files or folders that the variables name, without any private key that lies among them."""
    found: list[str] = []
    for path in [Path(value) for name in variables if (value := os.environ.get(name))]:
        for file in path.glob("*") if path.is_dir() else [path]:
            with contextlib.suppress(OSError):
                found += _CERTIFICATE.findall(file.read_text(errors="replace"))
    return list(dict.fromkeys(found))


def _trust() -> ssl.SSLContext:
    context = httpx.create_ssl_context(trust_env=False)
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # W&B's client is not that strict
    context.load_default_certs()  # the system's, or those of $SSL_CERT_FILE and $SSL_CERT_DIR
    for certificate in _certificates(*_BUNDLES):
        with contextlib.suppress(ssl.SSLError):
            context.load_verify_locations(cadata=certificate)
    return context


def pass_on_certificates(file: Path) -> None:
    """W&B uploads from a Go program, which knows $SSL_CERT_FILE but not $REQUESTS_CA_BUNDLE. Call before it starts."""
    if not set(_certificates(*_BUNDLES)) <= set(_certificates("SSL_CERT_FILE")):
        write_atomically(file, "\n".join([*_certificates("SSL_CERT_FILE", *_BUNDLES), ""]))
        os.environ["SSL_CERT_FILE"] = str(file.absolute())
