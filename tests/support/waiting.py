from devtools.processes import wait_for


def wait_until(condition, description="the condition", timeout=60, get_diagnostics=lambda: ""):
    """Like `wait_for`, but a timeout raises AssertionError with the text of `get_diagnostics()`."""
    try:
        return wait_for(condition, description, timeout=timeout)
    except TimeoutError as error:
        raise AssertionError(f"{error}\n{get_diagnostics()}") from None
