"""One-line messages for the errors of image libraries."""

from collections.abc import Generator
from contextlib import contextmanager


@contextmanager
def translate_errors(error_type: type[Exception], prefix: str) -> Generator[None]:
    """Raise `error_type("prefix: cause")` in place of any error except MemoryError.

    Decoders report corrupt data through many exception types.
    """
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:
        if hasattr(error, "detail"):
            # libvips logs lines of "function: cause", or nothing when libpng rejects the data.
            cause = (vars(error)["detail"] or "").partition("\n")[0].split(": ", 1)[-1]
        else:
            cause = (getattr(error, "strerror", None) or str(error)).partition("\n")[0]
        raise error_type(f"{prefix}: {cause or 'the data is corrupt'}") from error
