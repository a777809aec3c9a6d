"""Where the read-only API listens."""

from gpuplan.config.documents import Section
from gpuplan.config.operation import Port


class WebSettings(Section):
    host: str = "127.0.0.1"
    port: Port = 8470
