"""Gives regexes for the common ASCII forms of JSON Schema's string formats."""

_HEX = "[0-9a-fA-F]"
_MONTH_AND_DAY = (
    "(0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
)
_FOURS = "(0[48]|[2468][048]|[13579][26])"
_YEAR = "([1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_DATE = f"({_YEAR}-({_MONTH_AND_DAY})|([0-9]{{2}}{_FOURS}|{_FOURS}00)-02-29)"
_CLOCK = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](\.[0-9]{{1,9}})?(Z|[+-]{_CLOCK})"
_N = "[0-9]{1,9}"
_HOURS = f"T({_N}H({_N}M({_N}S)?)?|{_N}M({_N}S)?|{_N}S)"
_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_GROUP = f"{_HEX}{{1,4}}"
_IPV6 = "|".join(
    [
        f"({_GROUP}:){{7}}{_GROUP}",
        f"::({_GROUP}(:{_GROUP}){{0,6}})?",
        *(f"({_GROUP}:){{{n}}}(:|(:{_GROUP}){{1,{7 - n}}})" for n in range(1, 7)),
    ]
)
_LABEL = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,38}[a-zA-Z0-9])?"
_HOSTNAME = rf"{_LABEL}(\.{_LABEL}){{0,5}}"
_EMAIL = (
    rf"[a-zA-Z0-9_+-]{{1,20}}(\.[a-zA-Z0-9_+-]{{1,20}}){{0,2}}@({_LABEL}\.){{1,4}}[a-z]{{2,20}}"
)
_SEGMENT = f"([a-zA-Z0-9._~!$&'()*+,;=:@-]|%{_HEX}{{2}})"
_PATH = f"(/{_SEGMENT}+)*/?"
_QUERY = rf"(\?({_SEGMENT}|[/?])*)?(#({_SEGMENT}|[/?])*)?"
_URI = f"[a-z][a-z0-9+.-]{{0,19}}:(//({_HOSTNAME}(:[0-9]{{1,4}})?)?|{_SEGMENT}+){_PATH}{_QUERY}"
_URI_REFERENCE = f"{_URI}|[a-zA-Z0-9._~-]*{_PATH}{_QUERY}"
_POINTER = "(/([^/~]|~[01])*)*"

FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": f"P({_N}W|{_HOURS}|({_N}Y({_N}M({_N}D)?)?|{_N}M({_N}D)?|{_N}D)({_HOURS})?)",
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "ipv6": _IPV6,
    **dict.fromkeys(("hostname", "idn-hostname"), _HOSTNAME),
    **dict.fromkeys(("email", "idn-email"), _EMAIL),
    **dict.fromkeys(("uri", "iri"), _URI),
    **dict.fromkeys(("uri-reference", "iri-reference"), _URI_REFERENCE),
    "uri-template": rf"([a-zA-Z0-9._~!$&()*+,;=:@/?#-]|%{_HEX}{{2}}|\{{[a-zA-Z0-9_]+\}})*",
    "json-pointer": _POINTER,
    "relative-json-pointer": f"(0|[1-9][0-9]*)(#|{_POINTER})",
}
