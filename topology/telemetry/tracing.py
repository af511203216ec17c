"""The `tracing` setting. While it is off, OpenTelemetry is not imported and no handler is wrapped."""

from topology.config.app_config import Config
from topology.errors import UserError
from topology.handlers.middleware import Middleware


def create_tracing_middleware(config: Config) -> list[Middleware]:
    """Raises UserError."""
    if not config.tracing:
        return []
    try:
        from topology.telemetry.spans import TracingMiddleware
    except ModuleNotFoundError:
        raise UserError("tracing = true needs OpenTelemetry. Install it: pip install 'faust-dlq[otel]'") from None
    return [TracingMiddleware(config)]
