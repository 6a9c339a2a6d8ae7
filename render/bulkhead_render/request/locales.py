"""The names of locales."""

from babel import Locale, UnknownLocaleError

_MAX_LENGTH = 35


def locale_tag(name: str) -> str:
    """As "en-MY", also from "en_my" or "en_MY.UTF-8". Raises ValueError for one that CLDR does not have."""
    try:
        return str(Locale.parse(name.strip()[:_MAX_LENGTH].replace("-", "_"))).replace("_", "-")
    except (ValueError, UnknownLocaleError):
        raise ValueError("it must be a known locale, such as en-US or de-CH") from None
