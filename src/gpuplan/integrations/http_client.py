"""An HTTP client that takes its proxy and certificates from the environment."""

from typing import Any

import httpx

from gpuplan.model.errors import InputError


def http_client(**options: Any) -> httpx.Client:
    """An `httpx.Client`, or an error that names the variable at fault. No error quotes a proxy's login."""
    try:
        return httpx.Client(**options)
    except OSError as error:
        raise InputError(
            f"SSL_CERT_FILE: cannot be read ({error.strerror}). Name a file of PEM certificates, or unset it."
        ) from None
    except (ValueError, ImportError, httpx.InvalidURL):  # SOCKS needs a package that gpuplan lacks.
        raise InputError(
            "HTTPS_PROXY, HTTP_PROXY, ALL_PROXY or NO_PROXY: cannot be used. "
            "Write a proxy like http://proxy.example.org:3128, or unset it."
        ) from None
