"""The string formats of the JSON Schema drafts, and some of pydantic's, as regexes.

None is wider than the validator's own check.
"""

_LEAP_YEAR = r"(?:\d\d(?:0[48]|[2468][048]|[13579][26])|(?:0[48]|[2468][048]|[13579][26])00)"
_YEAR = r"(?:[1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_DAY = r"(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1\d|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
_DATE = rf"(?:{_YEAR}-{_DAY}|{_LEAP_YEAR}-02-29)"
_CLOCK = r"(?:[01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_CLOCK}:[0-5]\d(?:\.\d{{1,12}})?(?:[Zz]|[+-]{_CLOCK})"

# With more digits, a duration could overflow Python's timedelta.
_SPAN_TIME = r"T(?:#H(?:#M)?(?:#S)?|#M(?:#S)?|#S)".replace("#S", r"\d{1,9}S")
_DURATION = f"P(?:(?:#Y(?:#M)?(?:#D)?|#M(?:#D)?|#D)(?:{_SPAN_TIME})?|{_SPAN_TIME}|#W)".replace("#", r"\d{1,6}")

_OCTET = r"(?:25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"{_OCTET}(?:\.{_OCTET}){{3}}"
_HEX = "[0-9a-fA-F]"
_GROUP = f"{_HEX}{{1,4}}"


def _ipv6() -> str:
    low_half = f"(?:{_GROUP}:{_GROUP}|{_IPV4})"
    forms = [f"(?:{_GROUP}:){{6}}{low_half}"]
    for after in range(8):
        left = f"(?:(?:{_GROUP}:){{0,{6 - after}}}{_GROUP})?" if after < 7 else ""
        right = f"(?:{_GROUP}:){{{after - 2}}}{low_half}" if after > 1 else _GROUP * after
        forms.append(f"{left}::{right}")
    return f"(?:{'|'.join(forms)})"


def _uri(letters: str, relative: bool) -> str:
    """RFC 3986, or RFC 3987 if `letters` adds characters beyond ASCII."""

    def one(extra: str) -> str:
        return f"(?:[a-zA-Z0-9._~!$&'()*+,;={letters}{extra}-]|%{_HEX}{_HEX})"

    literal = rf"\[{_ipv6()}\]|"
    authority = rf"//(?:{one(':')}*@)?(?:{literal}{one('')}*)(?::\d*)?(?:/{one(':@/')}*)?"
    path = f"{one(':@')}{one(':@/')}*"
    body = f"[a-zA-Z][a-zA-Z0-9+.-]*:(?:{authority}|/?(?:{path})?)"
    if relative:
        body = f"(?:{body}|{authority}|/(?:{path})?|(?:{one('@')}+(?:/{one(':@/')}*)?)?)"
    return rf"{body}(?:\?{one(':@/?')}*)?(?:#{one(':@/?')}*)?"


_LABEL = "[a-zA-Z0-9](?:[a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_ATOM = "[a-zA-Z0-9!#$%&'*+/=?^_`{|}~-]+"
_WORD = "[a-zA-Z0-9]+(?:-+[a-zA-Z0-9]+)*"
_DOMAIN = rf"(?:{_WORD}\.)+[a-zA-Z]{{2,24}}"
"""With a top-level domain, as pydantic and zod want it."""
_EMAIL = rf"{_ATOM}(?:\.{_ATOM})*@{_DOMAIN}"
_PORT = r"(?:\d{1,4}|[1-5]\d{4}|6[0-4]\d{3})"
_POINTER = "(?:/(?:[^~/]|~[01])*)*"
_VARIABLE = r"\w+(?:\.\w+)*(?::[1-9]\d{0,2}|\*)?"
_INTERNATIONAL = "\u00a0-\ud7ff"

FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[Tt]{_TIME}",
    "duration": _DURATION,
    "email": _EMAIL,
    "idn-email": r"[^@\s]+@[^@\s]+",
    "hostname": rf"(?=.{{1,253}}$){_LABEL}(?:\.{_LABEL})*",
    "ipv4": _IPV4,
    "ipv6": _ipv6(),
    "uuid": "-".join(f"{_HEX}{{{width}}}" for width in (8, 4, 4, 4, 12)),
    "uri": _uri("", relative=False),
    "uri-reference": _uri("", relative=True),
    "iri": _uri(_INTERNATIONAL, relative=False),
    "iri-reference": _uri(_INTERNATIONAL, relative=True),
    "uri-template": rf"(?:[!#$&(-;=?-\[\]_a-z~]|%{_HEX}{_HEX}|\{{[+#./;?&]?{_VARIABLE}(?:,{_VARIABLE})*\}})*",
    "json-pointer": _POINTER,
    "relative-json-pointer": rf"(?:0|[1-9]{{1,9}})(?:#|{_POINTER})",
}
FORMATS |= {
    f"uuid{version}": f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-[89abAB]{_HEX}{{3}}-{_HEX}{{12}}"
    for version in "1345678"
}
FORMATS["ipvanyaddress"] = f"{_IPV4}|{_ipv6()}"
FORMATS["http-url"] = rf"(?={FORMATS['uri']}$)https?://(?:{_DOMAIN}|{_IPV4}|localhost)(?::{_PORT})?(?:[/?#].*)?"
FORMATS_CHECKED_AT_END = frozenset(["regex", "idn-hostname"])
